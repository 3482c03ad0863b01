"""label.html: one file with the pairs, their pictures, and the code that shows them."""

from collections.abc import Container

import jinja2

from regime_jax.study.episodes import check_page_size
from regime_jax.study.store import Study

PAGE = "label.html"


def page_text(study: Study, *, without: Container[str]) -> str:
    """The page for all pairs but those whose ids are in `without`."""
    pairs, media = [], {}
    for shown in study.shown():
        for pair in shown["pairs"]:
            if pair["id"] not in without:
                pairs.append(pair)
                for side in pair["sides"]:
                    del side["account"]
                    media.update({key: shown["media"][key] for key in side["media"]})
    data = {
        "token": study.token,
        "features": study.shown_names,
        "grid": study.source.get("grid"),
        "pairs": pairs,
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    text = templates.get_template(PAGE).render(data=data, media=media)
    check_page_size(len(text))
    return text
