"""A job's /metrics and /healthz, as Prometheus and a probe see them."""

import http.client

from prometheus_client.parser import text_string_to_metric_families


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path)
    reply = connection.getresponse()
    return reply.status, reply.read().decode()


def scrape(port, feed=None):
    """By name without the prefix, followed by the values of the labels besides the job's."""
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {
        " ".join(
            [one.name.removeprefix("icefeed_"), *(v for k, v in one.labels.items() if k != "name")]
        ): one.value
        for family in families
        for one in family.samples
        if feed in (None, one.labels.get("name"))
    }
