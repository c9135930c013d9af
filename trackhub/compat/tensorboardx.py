"""What a `SummaryWriter` of tensorboardX becomes when it is taken over. Some of its calls differ from torch's."""

from typing import Any

import tensorboardX
import torch

from trackhub.compat.tiles import as_tensor
from trackhub.compat.writers import JournaledWriter


class SummaryWriter(JournaledWriter, tensorboardX.SummaryWriter):  # type: ignore[misc]
    """Has tensorboardX's arguments, and records as the drop-in for torch's writer does."""

    _summaries = "tensorboardX.summary"

    @classmethod
    def _adopt(cls, writer: Any, purge_step: int | None) -> None:
        if writer._write_to_disk:
            super()._adopt(writer, purge_step)

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, walltime: Any = None, *names: Any, **more: Any
    ) -> None:
        super().add_scalar(tag, scalar_value, global_step, walltime)

    def add_hparams(self, hparam_dict: Any, metric_dict: Any, name: Any = None, global_step: Any = None) -> None:  # type: ignore[override]
        self._add_hparams(hparam_dict, metric_dict, name, global_step)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "NCHW"
    ) -> None:
        if isinstance(img_tensor, list):
            img_tensor, dataformats = torch.stack(list(map(as_tensor, img_tensor))), f"N{dataformats[-3:]}"
        super().add_images(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(  # type: ignore[override]
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: Any = None,
        dataformats: str = "CHW",
        labels: Any = None,
        **more: Any,
    ) -> None:
        given = tag, img_tensor, box_tensor, global_step, walltime
        super().add_image_with_boxes(*given, dataformats=dataformats, labels=labels, **more)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: Any = None,
        dataformats: str = "NTCHW",
    ) -> None:
        frames = as_tensor(vid_tensor).permute([dataformats.upper().index(letter) for letter in "NTCHW"])
        super().add_video(tag, frames, global_step, fps, walltime)
