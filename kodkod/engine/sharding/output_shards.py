"""How ranks share the output matrix of a token mixer, which mixes the heads that they hold apart."""

from dataclasses import dataclass

from kodkod.engine.formats.cut import Cut
from kodkod.engine.formats.stored import StoredLinear
from kodkod.engine.sharding.exchange import Collectives, Gathered, Join, gather_values, summed
from kodkod.engine.sharding.shards import Sharder


@dataclass(frozen=True)
class OutputSharding:
    """How an output matrix is sharded. Usually each rank multiplies its own heads, and the results are added. But a
    permuted matrix's groups mix all heads, so its inputs are gathered, and then each rank's run of outputs."""

    inputs: tuple[range, ...] = ()  # each rank's runs, if they are gathered. A rank that has all heads needs none
    outputs: tuple[range, ...] = ()

    @property
    def row_values(self) -> int:
        """The number of temporary values that the gathers need for each row."""
        return gather_values(self.inputs) + gather_values(self.outputs)

    def joins(self, collectives: Collectives | None) -> tuple[Join | None, Join]:
        """The collective before the matrix, if any, and the one after it."""
        if collectives is None or not self.outputs:
            return None, summed(collectives)
        return Gathered(collectives, self.inputs) if self.inputs else None, Gathered(collectives, self.outputs)


def cut_output(
    output: StoredLinear, inputs: tuple[range, ...], sharder: Sharder, kind: str
) -> tuple[StoredLinear, OutputSharding]:
    """This rank's part of the matrix. `inputs` has the features of each rank's heads."""
    rank, layer = sharder.rank, output.layer
    if not output.permuted:
        return output.cut(Cut(inputs[rank], range(layer.out_features), biased=rank == 0)), OutputSharding()
    outputs = sharder.features(f"{kind} output", layer.out_features)
    return output.cut(Cut(range(layer.in_features), outputs[rank])), OutputSharding(inputs, outputs)
