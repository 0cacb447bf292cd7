//! What the tools' reports have in common: tables, an HTML page, its charts, and CSV.

pub(crate) mod page;
pub(crate) mod plots;
pub(crate) mod sheet;
pub mod table;

/// The name of an enum's variant in JSON, which the other formats use too.
pub(crate) fn word(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}
