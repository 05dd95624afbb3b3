from numpy.testing import assert_array_less
from support.examples import is_png, load


def test_prices_and_greeks_agree_with_hestons_formula(tmp_path):
    result, exact = load("heston").main(paths=100_000, output=tmp_path)

    assert set(exact) == {"price", "delta", "vega", "rho"}
    for name, values in exact.items():
        error = result.stderr[name]
        assert_array_less(abs(result.mean[name] - values), 4 * error, err_msg=name)
        assert_array_less(error, 0.01 * values.max(), err_msg=name)
    assert is_png(tmp_path / "heston.png")
