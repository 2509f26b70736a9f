"""Every job's last step, which renders what the output's format needs from a row."""

from pipeline.steps import truncation
from pipeline.steps.base import Context, Step
from pipeline.steps.exports.base import Export
from pipeline.steps.exports.chat import Chat
from pipeline.steps.exports.preference import RankedPair, WrittenPair
from pipeline.steps.exports.splits import GROUP_KEY, HELD_OUT_KEY
from pipeline.steps.model_step import ModelStep

__all__ = ["ADDED_META_KEYS", "Chat", "Export", "RankedPair", "export_step"]

# Some rows get these as they are written.
ADDED_META_KEYS = (truncation.META_KEY, GROUP_KEY, HELD_OUT_KEY)


def export_step(context: Context, generating: list[ModelStep], sampled: list[Step]) -> Export:
    spec = context.job.output
    if spec.format == "preference" and spec.score:
        return RankedPair(context, generating, sampled)
    if spec.format == "preference":
        return WrittenPair(context, generating)
    return Chat(context, generating) if spec.format == "chat" else Export(context)
