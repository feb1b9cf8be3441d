"""Your own verifier: python examples/own_verifier.py"""

from torch import Tensor

import specforce
from specforce import ops
from specforce.verifiers import Draft, Verifier


class Still(Verifier):
    """Commit a token that is like the last clean frame at its own place. Be more lenient with every step."""

    reads_frame = False

    def score(self, draft: Draft) -> Tensor:
        return ops.draft_scores(draft.latents, draft.history, active=draft.active, backend=draft.backend)

    def threshold(self, step: int) -> float:
        return 0.1 * step


if __name__ == "__main__":
    demo = specforce.Pipeline.from_pretrained("demo")
    print(f"{demo(demo.prompts[0], frames=9, verifier=Still()).mean_steps:.2f} mean steps")
