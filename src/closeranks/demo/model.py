"""A GPT over bytes, with about half a million parameters."""

import torch
from torch import Tensor, nn

CONTEXT = 64
_WIDTH, _HEADS, _LAYERS, _DROPOUT = 128, 4, 2, 0.1


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.from_heads = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_heads(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(attended.transpose(1, 2).flatten(2))
        return torch.add(x, nn.functional.dropout(self.mlp(x), _DROPOUT, self.training))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, _WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(_LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each window's bytes from those before them."""
        logits = self.head(self.blocks(self.tokens(windows[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
