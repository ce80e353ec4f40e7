import pytest

from rlkit import VariantGenerator


def test_variants_are_the_product_and_may_depend_on_later_keys():
    generator = VariantGenerator().add("size", lambda env: [1, 2] if env == "a" else [3])
    generator.add("env", ["a", "b"]).add("seed", range(2))
    assert [tuple(variant.values()) for variant in generator.variants()] == [
        (size, env, seed) for size, env in [(1, "a"), (2, "a"), (3, "b")] for seed in (0, 1)
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("abc", "must be a list"),
        ([], "no values"),
        (lambda sed: [1], "'seed'"),
        (lambda x: [1], "x -> x"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        VariantGenerator().add("seed", [1]).add("x", values).variants()
