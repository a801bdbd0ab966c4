"""A reply's token counts, under the names of any API."""

from loadgen.workload.apis.replies import Usage
from loadgen.workload.traces.calls import CallUsage
from loadgen.workload.traces.records import Record


def usage_of(usage: object, record: Record) -> CallUsage:
    return CallUsage(*record.read(Usage, usage or {}).counts())
