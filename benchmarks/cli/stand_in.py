"""The option with which a user lets a model speak for another implementation or machine."""

import click

stand_in_option = click.option(
    "--stand-in",
    metavar="SOURCE",
    help="Apply the model to another implementation or machine than this one, its source.",
)
