"""Errors that a user can cure. Each message names the cause and the cure."""


class DiffAttnError(Exception):
    """Base class. The command line prints these without a traceback."""


class CheckpointError(DiffAttnError):
    """A model cannot be found, read or supported."""


class OutputError(DiffAttnError):
    """The output cannot be written where it was asked for."""


class SettingsError(DiffAttnError):
    """An option or a recipe is invalid."""


class DataError(DiffAttnError):
    """Data cannot be read or used."""


class NoSuchData(DataError):
    """Data is not to be found from this machine."""


class VerificationError(DiffAttnError):
    """A written model does not compute what it should, so it was discarded."""


class HubError(DiffAttnError):
    """An upload cannot be made."""


class TrainingError(DiffAttnError):
    """Training stopped before its end."""


class OutOfMemory(TrainingError):
    """A device had too little memory."""


class DivergedError(TrainingError):
    """The loss stopped being finite."""
