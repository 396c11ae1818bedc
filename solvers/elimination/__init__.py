"""The steps that LU and IMe share: panel, swaps, and the update with look-ahead."""
