"""Read a server's /metrics."""

from prometheus_client.parser import text_string_to_metric_families


def scraped(server, name, token=None, **labels):
    """The sum of the series that have these labels, or None if there is none."""
    headers = {"authorization": f"Bearer {token}"} if token else {}
    text = server.http.get("/metrics", headers=headers).raise_for_status().text
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"modelbay_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None
