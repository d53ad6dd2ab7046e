"""Which of a model's weights keep their packed form between calls. The others are packed in each."""

# Winograd's form is up to eight times its weight. Past this it comes from memory either way.
MOST_PACKED_BYTES = 16 << 20


def is_worth_keeping(packed_bytes: int, plain_bytes: int) -> bool:
    return packed_bytes <= max(MOST_PACKED_BYTES, plain_bytes + plain_bytes // 4)
