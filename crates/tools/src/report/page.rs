//! One page that loads nothing and runs nothing.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::plots;
use nvmerail_proto::text::one_line;

pub fn document(title: &str, body: &Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { (body) }
        }
    }
}

/// Pairs of a heading and a line.
pub fn facts(lines: Vec<(&str, String)>) -> Markup {
    html! { dl { @for (heading, line) in lines { dt { (heading) } dd { (one_line(&line)) } } } }
}

pub fn legend<'a>(names: impl IntoIterator<Item = &'a str>) -> Markup {
    html! {
        p.legend { @for (index, name) in names.into_iter().enumerate() {
            @let RGBColor(red, green, blue) = plots::colour(index);
            span { i style={ "background: rgb(" (red) "," (green) "," (blue) ")" } {} (name) }
        } }
    }
}

pub fn chart(caption: &str, svg: String) -> Markup {
    html! { figure { figcaption { (caption) } (PreEscaped(svg)) } }
}
