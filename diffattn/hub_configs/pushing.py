"""Uploads a model that is already written."""

import os

from huggingface_hub import ModelCard

from diffattn.core.interface import takes
from diffattn.hub_configs.destination import Destination, Lineage
from diffattn.hub_configs.model_folder import write_model
from diffattn.hub_configs.upload import base_of_adapter, card_to_upload, upload_adapter, upload_model
from diffattn.runs.disk import system_scratch
from diffattn.weights.opening import Merged, open_model
from diffattn.weights.record import write_record
from diffattn_settings.commands import Push


@takes(Push)
def push(options: Push) -> str:
    """Upload a model in one commit, and return the commit's URL. The token is found as `huggingface_hub` finds it."""
    checkpoint = open_model(options.model, base=None if options.adapter else options.base, any_family=True)
    checkpoint.stored_tensors()  # a damaged model is refused before the repo is touched
    base_model = base_of_adapter(checkpoint, options.base) if options.adapter else None
    target = f"{options.repo}@{options.revision}" if options.revision else options.repo
    card = ModelCard(card_to_upload(checkpoint, options.repo), ignore_metadata_errors=True)
    lineage = Lineage.of(checkpoint, base_model.name if base_model else None)
    destination = Destination.prepare(target, options, lineage, card)
    with destination.reassuring(os.fspath(options.model)):
        if base_model:
            return upload_adapter(checkpoint, base_model, destination)
        if not isinstance(checkpoint, Merged):
            return upload_model(checkpoint, destination)
        with system_scratch() as folder:
            write_model(folder, checkpoint, checkpoint.raw_config, checkpoint.tensors, checkpoint.record)
            write_record(folder, checkpoint.record)
            return upload_model(open_model(folder), destination)
