"""The names of places, and the places that are blamed for serial sections."""

import pytest

from solvemeter.analysis.traces.places import Place
from solvemeter.analysis.traces.span import find_span
from solvemeter.analysis.traces.threads import thread_losses

from support.hybrid import write_hybrid


@pytest.mark.parametrize(
    ("whole", "short"),
    [
        ("app::Halo<double>::sum()", "app::Halo::sum"),
        ("unsigned long std::f<std::vector<int> >(void (*)(int), int [3]) const &", "std::f"),
        ("bool operator< <int>(A<int> const&, A<int> const&)", "operator<"),
        ("std::ostream& n::operator<< <char>(std::ostream&, char)", "n::operator<<"),
        ("bool operator<<int>(A<int>)", "operator<"),
        ("A<int>::operator>(int)", "A::operator>"),
        ("A<int>::operator->() const", "A::operator->"),
        ("A::operator[](int)", "A::operator[]"),
        ("operator new[](unsigned long)", "operator new[]"),
        ("A::operator unsigned int() const", "A::operator unsigned int"),
        ("A::f(int) const::{lambda(int)#2}::operator()(int) const", "A::f::{lambda#2}::operator()"),
        ("void n::(anonymous namespace)::f<((1)>(2))>(int)", "n::f"),
        ("(anonymous namespace)::f", "f"),
        ("name[abi:cxx11](int) [clone ._omp_fn.0]", "name"),
        ("decltype ({parm#1}->x) get<A>(A*)", "get"),
        *((name, None) for name in ("operator()", "(reading the clock)", "a (2).so+0x1f", "f<int")),
        ("x" * 1000, f"{'x' * 39}…{'x' * 40}"),
    ],
)
def test_a_functions_name_is_shortened_for_the_reader(whole, short):
    assert str(Place(whole, "/src/a.cpp", 7)) == f"{short or whole} (a.cpp:7)"


def test_an_anonymous_namespace_is_the_users():
    assert [Place(f).is_of_system for f in ("(anonymous namespace)::f()", "(kernel)")] == [0, 1]


@pytest.mark.parametrize(("sampled", "line"), [([3, 3, 3, 4, 4, 2], 8), ([3, 3, 3, 3, 4, 4], 9)])
def test_a_serial_section_is_one_loss_in_the_users_code(tmp_path, sampled, line):
    path = write_hybrid(tmp_path / "g.h5", sampled)
    (loss,) = (each for each in thread_losses(path, find_span(path)) if each.seconds > 1e-9)
    assert (loss.kind, loss.place.line) == ("serial_section", line)
    assert loss.seconds == pytest.approx(0.3)
    assert "such as sin" in loss.description
