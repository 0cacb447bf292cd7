//! Turns the output of `perf script` into a flame graph in SVG, for `scripts/flamegraph`.

use std::error::Error;
use std::io;

use inferno::collapse::Collapse;
use inferno::collapse::perf::{Folder, Options};
use inferno::flamegraph;

fn main() -> Result<(), Box<dyn Error>> {
    let (mut folding, mut stacks) = (Options::default(), Vec::new());
    folding.annotate_kernel = true;
    Folder::from(folding).collapse(io::stdin().lock(), &mut stacks)?;
    let mut drawing = flamegraph::Options::default();
    drawing.title = "An nvmerail worker".to_owned();
    Ok(flamegraph::from_reader(&mut drawing, &stacks[..], io::stdout().lock())?)
}
