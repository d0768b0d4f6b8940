"""What a run measured, and the table of all runs."""

from collections import Counter
from dataclasses import dataclass
from statistics import median, quantiles

from routing.load import Sample


@dataclass(frozen=True)
class Run:
    samples: list[Sample]
    ideal_tokens: int
    requests_by_engine: list[int]
    # The router's own reasons for its choices.
    decisions: Counter[str]

    @property
    def prompt_tokens(self) -> int:
        return sum(sample.prompt_tokens for sample in self.samples)

    @property
    def cached_tokens(self) -> int:
        return sum(sample.cached_tokens for sample in self.samples)

    @property
    def of_ideal(self) -> float:
        return self.cached_tokens / self.ideal_tokens

    def __str__(self) -> str:
        split = " + ".join(map(str, self.requests_by_engine))
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.decisions.most_common())
        return f"{self.of_ideal:.1%} of ideal; {split} requests; {reasons}"


def table(runs: dict[str, list[Run]]) -> str:
    head = [
        "| Router | Cached | Ideal | Of ideal | Worst round | TTFT median, ms | p95, ms |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    return "\n".join(head + [row(router, rounds) for router, rounds in runs.items()])


def row(router: str, runs: list[Run]) -> str:
    prompt = sum(run.prompt_tokens for run in runs)
    cached = sum(run.cached_tokens for run in runs)
    ideal = sum(run.ideal_tokens for run in runs)
    shares = cached / prompt, ideal / prompt, cached / ideal, min(run.of_ideal for run in runs)
    ttfts = [sample.ttft_ms for run in runs for sample in run.samples]
    times = median(ttfts), quantiles(ttfts, n=20)[-1]
    cells = [router, *(f"{share:.1%}" for share in shares), *(f"{ms:,.0f}" for ms in times)]
    return f"| {' | '.join(cells)} |"
