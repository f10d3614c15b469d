"""How many tokens and heads each rank takes."""


def even_shares(count: int, ranks: int) -> list[int]:
    """The last ranks take what is left over."""
    each, left_over = divmod(count, ranks)
    return [each] * (ranks - left_over) + [each + 1] * left_over


def token_shares(tokens: int, ranks: int) -> list[int]:
    """Nearly even, but the first rank always has fewer than the last.

    So a tensor holds a share of some tokens exactly if its length differs between ranks. That tells self-attention
    from cross-attention, whatever the prompt's length and however the model has joined its tokens.
    """
    shares = even_shares(tokens, ranks)
    if shares[0] == shares[-1]:
        shares[0] -= 1
        shares[-1] += 1
    return shares


def can_share(tokens: int, ranks: int) -> bool:
    """Whether every rank gets a token."""
    return tokens > ranks
