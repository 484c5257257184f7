"""Growing pauses for nodes whose updates keep being refused."""

from sunfed.protocol.backoff import Backoff
from sunfed.protocol.model_card import Work


class RefusalBackoff(dict[str, Backoff]):
    """By node. A receipt leaves before its update is judged, so the node cannot count these. A restart forgets them."""

    def count(self, node: str, work: Work, refusal: str | None, now_s: float) -> None:
        if refusal:
            self[node] = self.get(node, Backoff()).after_failure(work, f"its update was refused, as {refusal}", now_s)
        elif node in self:
            self[node] = self[node].after_success(work)

    def reason(self, node: str, now_s: float, work: Work | None = None) -> str:
        return self[node].reason(now_s, work) if node in self else ""
