//! One page that loads nothing and runs nothing.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;

use super::plots;
use super::table::Table;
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

/// A table with no rows is left out. With the class `checks`, a row's first cell gives its colour.
pub fn table(table: &Table, class: Option<&str>) -> Markup {
    let has_status = class.is_some_and(|class| class.contains("checks"));
    html! { @if !table.rows.is_empty() { div.scroll { table class=[class] {
        tr { @for name in &table.head { th { (name) } } }
        @for row in &table.rows {
            tr data-status=[has_status.then_some(&row[0])] { @for cell in row { td { (one_line(cell)) } } }
        }
    } } } }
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
