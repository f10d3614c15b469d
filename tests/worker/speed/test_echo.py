"""A call's first attention is reused in the next, if its inputs are the same."""

import torch

from farm_worker.speed.echo import Echo


def test_only_a_calls_first_attention_is_reused_and_only_for_equal_inputs():
    echo = Echo()
    one, other = torch.randn(2, 4, 8).bfloat16()

    def attentions_computed(heads):
        """In a call that attends twice."""
        computed = []

        def attend():
            computed.append(heads)
            return heads * 2

        echo.listening = True
        for _ in range(2):
            output = echo(attend, [heads], None)
            assert torch.equal(output, heads * 2)
            output.zero_()
        return len(computed)

    assert [attentions_computed(heads) for heads in (one, one, one, other)] == [2, 1, 2, 2]
