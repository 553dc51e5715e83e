"""The README's chart: on each workload, our rate beside Triton's and the best other peer's."""

LEFT, WIDE, BAR, GAP = 170, 440, 16, 14
COLOURS = ("#2b7bd6", "#8a8f98", "#c3c7cd")


def svg(ratios: dict[str, dict[str, float]]) -> str:
    """By workload and peer, how many times the peer's rate ours is."""
    rows = {}
    for title, own in ratios.items():
        other = min((peer for peer in own if peer != "Triton"), key=own.__getitem__)
        ours = own["Triton"]
        rows[title] = {"modelport": ours, "Triton": 1, other: ours / own[other]}
    scale, top = WIDE / max(max(row.values()) for row in rows.values()), 44
    heading = "Requests a second, as multiples of Triton's with its Python backend"
    parts = [f'<text x="12" y="24" font-weight="bold">{heading}</text>']
    for title, row in rows.items():
        parts.append(f'<text x="{LEFT - 10}" y="{top + 28}" text-anchor="end">{title}</text>')
        for (name, value), colour in zip(row.items(), COLOURS, strict=True):
            wide = round(value * scale)
            parts.append(
                f'<rect x="{LEFT}" y="{top}" width="{wide}" height="{BAR - 2}" fill="{colour}"/>'
            )
            parts.append(f'<text x="{LEFT + wide + 6}" y="{top + 12}">{name} {value:.2f}</text>')
            top += BAR
        top += GAP
    size = f'width="{LEFT + WIDE + 120}" height="{top}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
