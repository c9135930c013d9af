"""The client's own stand-in for a server, which here also keeps the steps of curves, and refuses those that fall."""

from neptune.exceptions import MetadataInconsistency
from neptune.internal.backends.api_model import FloatPointValue, FloatSeriesValues
from neptune.internal.backends.neptune_backend_mock import NeptuneBackendMock
from neptune.internal.operation import DeleteAttribute, LogFloats

NOT_RISING = "X-coordinates (step) must be strictly increasing for series attribute: {}. Invalid point: {}"


class NeptuneImitation(NeptuneBackendMock):
    """All runs share its `curves`. As a server does, it answers with errors, and stores the rest of a request."""

    def __init__(self):
        super().__init__()
        self.curves = {}
        self.refuses = lambda operation: False

    def execute_operations(self, container_id, container_type, operations, operation_storage):
        taken = [operation for operation in operations if not self.refuses(operation)]
        _, errors = super().execute_operations(container_id, container_type, taken, operation_storage)
        errors += [MetadataInconsistency("made-up refusal")] * (len(operations) - len(taken))
        for operation in taken:
            path = "/".join(operation.path)
            if isinstance(operation, DeleteAttribute):
                self.curves.pop(path, None)
            for entry in operation.values if isinstance(operation, LogFloats) else ():
                curve = self.curves.setdefault(path, [])
                if curve and entry.step <= curve[-1][0]:
                    errors.append(MetadataInconsistency(NOT_RISING.format(path, float(entry.step))))
                else:
                    curve.append((entry.step, entry.value))
        return len(operations), errors

    def get_float_series_values(self, container_id, container_type, path, offset, limit):
        curve = self.curves["/".join(path)]
        page = [FloatPointValue(0, float(step), value) for step, value in curve[offset : offset + limit]]
        return FloatSeriesValues(len(curve), page)
