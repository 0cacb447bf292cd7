//! A report as files in a folder.

use std::io;
use std::path::{Path, PathBuf};

use super::{Report, html, sheet};

impl Report {
    /// Writes `compare.json`, `compare.csv`, `ratios.csv` and `compare.html`, and returns their paths.
    pub fn save(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let files = [
            ("compare.json", serde_json::to_vec_pretty(self)?),
            ("compare.csv", sheet::arms(self)?),
            ("ratios.csv", sheet::ratios(self)?),
            ("compare.html", html::page(self).into_string().into_bytes()),
        ];
        let write = |(name, bytes)| std::fs::write(folder.join(name), bytes).map(|()| folder.join(name));
        files.into_iter().map(write).collect()
    }
}
