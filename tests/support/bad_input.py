"""Small inputs that stand for very large ones."""

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


def nested(levels, opening='{"a": ', inside="1", closing="}"):
    return opening * levels + inside + closing * levels
