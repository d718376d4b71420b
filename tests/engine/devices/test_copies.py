"""Copies between cards. Tensors of the CPU stand in, with a card's name."""

import pytest
import torch

from kodkod.engine.devices import copies

FIRST, SECOND = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture
def board(monkeypatch):
    """Call it with the size from which direct copies to the second card are lost. It returns the direct copies."""
    direct = []

    def build(lost_from):
        class OnCard(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl
            is_cpu = False
            device = property(lambda self: self.card)

            def cpu(self):
                return self.as_subclass(torch.Tensor).clone()

            def copy_(self, source, non_blocking=False):
                if isinstance(source, OnCard):
                    direct.append(len(source))
                    if self.card == SECOND and len(source) >= lost_from:
                        return self
                return super().copy_(source)

        def place(values, card):
            tensor = values.clone().as_subclass(OnCard)
            tensor.card = card
            return tensor

        def to(self, device, non_blocking=False):
            return place(torch.zeros(self.shape, dtype=self.dtype), device).copy_(self)

        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch, "zeros_like", lambda like, device: place(0 * like, device))
        return direct

    copies._copies_arrive.cache_clear()
    yield build
    copies._copies_arrive.cache_clear()


@pytest.mark.parametrize("lost_from", [1, 1000, torch.inf])
def test_copies_arrive_on_a_board_that_loses_direct_ones(board, caplog, lost_from):
    direct, values = board(lost_from), torch.arange(2000)
    source, target = values.to(FIRST), (0 * values).to(SECOND)
    copies.copy_into(target, source)
    assert torch.equal(target.cpu(), values) and torch.equal(copies.moved(source, SECOND).cpu(), values)
    sound = lost_from == torch.inf
    assert direct.count(2000) == 2 * sound
    assert caplog.text.count("from cuda:0 to cuda:1 lose their data") == (not sound)


@pytest.mark.gpu(cards="3090,3090")
def test_copies_between_cards():
    values = torch.arange(100_000)
    assert torch.equal(copies.moved(copies.moved(values.to(FIRST), SECOND), FIRST).cpu(), values)
