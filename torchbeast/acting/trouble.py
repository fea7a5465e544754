"""Why a server's groups cannot go on."""

from torchbeast._core import Ending
from torchbeast.envs import batched_env_pb2 as wire


class Trouble(Exception):
    def __init__(
        self, text: str, ending: Ending = Ending.LOST, is_hung: bool = False, is_final: bool = False
    ) -> None:
        """`is_final` says that another try is unlikely to help."""
        super().__init__(text)
        self.text, self.ending, self.is_hung = text, ending, is_hung
        self.is_final = is_final or ending == Ending.REFUSAL

    @staticmethod
    def in_place_of(expected: str, reply: wire.Reply) -> "Trouble":
        fault = reply.fault
        if not reply.HasField("fault"):
            return Trouble(f"the server's reply is malformed: it holds no {expected}")
        if fault.leaving:
            return Trouble("it is shutting down", Ending.LEFT)
        return Trouble(fault.message, Ending.REFUSAL if fault.usage else Ending.FAULT)
