"""What model calls have used."""

from __future__ import annotations

from crewai_py._frozen import frozen


@frozen
class Usage:
    """Token counts as the servers reported them, for one reply or summed over many."""

    prompt_tokens: int = 0
    """All input tokens, the cached ones included."""
    completion_tokens: int = 0
    """All output tokens, the reasoning ones included."""
    cached_prompt_tokens: int = 0
    reasoning_tokens: int = 0
    successful_requests: int = 0
    """Counted by the run; a model leaves it at 0."""
    cost: float | None = None
    """Worked out by the run from `Limits(prices=)`. None unless every reply's cost is known."""

    def __post_init__(self) -> None:
        if self.cost is None and not (self.total_tokens or self.successful_requests):
            object.__setattr__(self, "cost", 0.0)  # Nothing was used, so the cost is known.

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: Usage) -> Usage:
        cost = None
        if self.cost is not None and other.cost is not None:
            # Rounded, so that the sum does not depend on the order in which replies came.
            cost = round(self.cost + other.cost, 12)
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_prompt_tokens + other.cached_prompt_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.successful_requests + other.successful_requests,
            cost,
        )
