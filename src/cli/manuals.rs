//! `completions` and `man`, which both describe the command line itself.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap_complete::Shell;
use serde_json::json;

use super::output::{Failure, Output};
use nvmerail_proto::os_error::writing;

/// Print the script that completes commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(nvmerail completions bash)")]
pub struct Completions {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

/// Write a manual page for each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nvmerail man ~/.local/share/man/man1")]
pub struct Man {
    /// The folder for them. Older pages in it are replaced
    dir: PathBuf,
}

pub fn completions(
    args: &Completions,
    mut parser: clap::Command,
    output: &mut Output,
) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut parser, "nvmerail", &mut script);
    let script = String::from_utf8_lossy(&script);
    output.report(&json!({ "script": script }), &script)
}

pub fn man(Man { dir }: &Man, parser: clap::Command, output: &mut Output) -> Result<(), Failure> {
    let mut parser = parser.disable_help_subcommand(true);
    parser.build();
    fs::create_dir_all(dir).and_then(|()| write_pages(&parser, dir)).map_err(|cause| {
        let why = writing(&cause, "check the folder and its permissions");
        Failure::io(format!("cannot write to {dir:?} {why}"))
    })?;
    output.report(&json!({ "dir": dir.to_string_lossy() }), "")
}

fn write_pages(command: &clap::Command, folder: &Path) -> io::Result<()> {
    // The synopsis that it would make by itself leaves out the options' values.
    let usage = command.clone().render_usage().to_string().replacen("Usage: ", "", 1);
    let page = clap_mangen::Man::new(command.clone().override_usage(usage))
        .source(concat!("nvmerail ", env!("CARGO_PKG_VERSION")));
    let mut roff = Vec::new();
    page.render(&mut roff)?;
    // What follows the options in a help is its examples, whose lines must not be filled.
    let roff = String::from_utf8_lossy(&roff).replace(".SH EXTRA\n", ".SH EXAMPLES\n.nf\n");
    let roff = roff.replace(".nf\nExamples:\n", ".nf\n").replace(".nf\nExample:\n", ".nf\n");
    fs::write(folder.join(page.get_filename()), roff)?;
    command
        .get_subcommands()
        .filter(|inner| !inner.is_hide_set())
        .try_for_each(|inner| write_pages(inner, folder))
}
