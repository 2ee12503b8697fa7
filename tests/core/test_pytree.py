import jax

import jaxdiscrim as jd


class WithDefaults(jd.Pytree):
    scale: float = 2.0
    name: str = jd.static(default="plain")

    def __init__(self):
        pass


def test_pytree_preserves_fields_with_default_values():
    doubled = jax.tree.map(lambda leaf: 2 * leaf, WithDefaults())
    assert (doubled.scale, doubled.name) == (4.0, "plain")
