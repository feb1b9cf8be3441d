import torch


class Knowing:
    """Drafts the right answer, with a share of wrong tokens."""

    def __init__(self, answers, k, wrong):
        self.answers, self.k, self.wrong = torch.nn.functional.pad(answers, (0, k), value=5), k, wrong

    def start(self, source):
        def propose(rows, prefix, lengths):
            draft = self.answers[rows].gather(1, lengths[:, None] + torch.arange(self.k, device=rows.device))
            return draft.where(torch.rand(draft.shape, device=rows.device) >= self.wrong, 5)

        return propose
