"""Thinking signatures. They are self-contained, so they stay valid after the server restarts."""

from hashlib import blake2b

from tests.mock_api.schema import RequestValidationError, Thinking

NO_THINKING = "0" * 16


def compute_digest(*parts: bytes) -> bytes:
    return blake2b(b"\0".join(parts), digest_size=8).digest()


def sign_thinking(text: str, binding_digest: bytes, previous_digest: str) -> Thinking:
    """Bind `text` to the preceding conversation, and to the digest of the previous thinking block."""
    binding = binding_digest.hex() + previous_digest
    return Thinking(text, binding + compute_digest(binding.encode(), text.encode()).hex())


def get_thinking_digest(block: Thinking) -> str:
    return block.signature[32:]


def is_bound(block: Thinking, binding_digest: bytes, previous_digest: str) -> bool:
    """Return whether `block` was signed at this position. The oldest thinking blocks may be omitted."""
    binding = block.signature[:32]
    if get_thinking_digest(block) != compute_digest(binding.encode(), block.thinking.encode()).hex():
        raise RequestValidationError("Invalid `signature` in `thinking` block")
    return binding[:16] == binding_digest.hex() and previous_digest in (NO_THINKING, binding[16:])
