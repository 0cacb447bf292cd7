//! What the reports of `compare` and `qualify` have in common: a page, its charts, and CSV.

pub mod page;
pub mod plots;
pub mod sheet;
