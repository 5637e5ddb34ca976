"""Constructed: a loss that runs the head's backward pass chunk by chunk, as torchtitan's does."""


class ChunkedLoss:
    def __call__(self, hidden, head):
        cut, total = hidden.detach().requires_grad_(), 0
        for rows in cut.chunk(4):
            loss = head(rows).square().mean()
            loss.backward()
            total += loss.detach()
        link = (hidden * cut.grad).sum()
        return link - link.detach() + total
