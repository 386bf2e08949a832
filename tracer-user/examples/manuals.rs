//! Writes qptrace's man pages and shell completions. `cargo xtask dist` runs this program for the
//! packages. It is not shipped.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Command, Parser};
use clap_complete::Shell;

const NAME: &str = "qptrace";
/// Where each shell looks, under `share`.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/qptrace"),
    (Shell::Zsh, "zsh/site-functions/_qptrace"),
    (Shell::Fish, "fish/vendor_completions.d/qptrace.fish"),
];

#[derive(Parser)]
struct Args {
    /// A directory that is laid out like /usr/share
    share: PathBuf,
}

/// The command line without its hidden commands, which completions would otherwise offer.
fn public_command() -> Command {
    let whole = qptrace::command_line();
    let public = whole
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    Command::new(NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .args(whole.get_arguments())
        .subcommands(public)
        .subcommand_required(true)
        .disable_help_subcommand(true)
}

fn save(path: &Path, text: &[u8]) -> Result<()> {
    let created = path.parent().map_or(Ok(()), fs::create_dir_all);
    let written = created.and_then(|()| fs::write(path, text));
    written.with_context(|| format!("cannot write {}", path.display()))
}

fn main() -> Result<()> {
    let Args { share } = Args::parse();
    let mut command = public_command();
    command.build();
    for page in command.get_subcommands().chain([&command]) {
        let name = page.get_display_name().unwrap_or(NAME);
        let mut text = Vec::new();
        clap_mangen::Man::new(page.clone())
            .title(name.to_uppercase())
            .source(format!("{NAME} {}", env!("CARGO_PKG_VERSION")))
            .render(&mut text)?;
        save(&share.join(format!("man/man1/{name}.1")), &text)?;
    }
    for (shell, name) in COMPLETIONS {
        let mut text = Vec::new();
        clap_complete::generate(shell, &mut command, NAME, &mut text);
        save(&share.join(name), &text)?;
    }
    Ok(())
}
