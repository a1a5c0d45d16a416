"""Texts of mixed kinds and lengths, on which an engine is compared with the model's own code."""

TEXTS = (
    "Hello.",
    "where is the nearest railway station",
    "The parcel came two days late, and the lid of the teapot was cracked.",
    "Rain is likely in the north by Thursday; the coast stays dry, with highs of 18 to 21 degrees.",
    "def mean(values): return sum(values) / len(values)",
    "Wir treffen uns morgen um halb neun vor dem Rathaus.",
    "A river slows where its valley widens, and drops the sand that it has carried from the hills. Over the "
    "centuries the sand builds a plain, on which people farm, since each flood renews the soil.",
)
