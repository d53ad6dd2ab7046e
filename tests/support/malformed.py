"""Strategies for fuzzing the readers of stored formats."""

from hypothesis import strategies as st

ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 9)
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def mutations(draw, value):
    """The JSON value with one part of it replaced or removed."""
    if not isinstance(value, list | dict) or not value or draw(st.integers(0, 9)) == 9:
        return draw(ANY_JSON)
    changed = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 4)) == 4:
        del changed[key]
    else:
        changed[key] = draw(mutations(value[key]))
    return changed
