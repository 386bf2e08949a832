//! Lists the words that qptrace can print, for `redact/vocabulary.rs`.
//!
//! These are the words of the product's string literals, and of the variants of the enums that are
//! printed by name. Comments, tests and all other names in the source are left out, so that no
//! rename and no comment can change what `--redact` lets through.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::Path;
use std::{env, fs};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The files and folders whose names end like this hold test code, which is full of made-up hosts.
const TEST_CODE: [&str; 5] = ["tests", "testing", "synthetic", "fake", "fixtures"];
/// An enum is printed by name if one of these words comes before it: in a derive, or as the macro
/// that declares the enum.
const SIGNS_OF_PRINTING: [&str; 4] = ["Serialize", "strum", "IntoStaticStr", "named"];

#[derive(Default)]
struct Words(BTreeSet<String>);

impl Words {
    fn add_path(&mut self, path: &Path) -> Result<(), Box<dyn Error>> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        if TEST_CODE.iter().any(|ending| name.ends_with(ending)) {
            return Ok(());
        }
        if path.is_dir() {
            for entry in path.read_dir()? {
                self.add_path(&entry?.path())?;
            }
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            // A new file is noticed too, because another file has to name it.
            println!("cargo::rerun-if-changed={}", path.display());
            let source = fs::read_to_string(path)?;
            let product = source.split("\nmod tests {\n").next().unwrap_or_default();
            // A file that does not parse is left for the compiler, whose error says more.
            self.add_code(product.parse().unwrap_or_default(), false);
        }
        Ok(())
    }

    /// Adds the words of some code. `is_printed` says whether the code begins with a printed enum.
    fn add_code(&mut self, code: TokenStream, mut is_printed: bool) {
        for token in code {
            is_printed |= is_sign_of_printing(&token);
            match token {
                TokenTree::Literal(literal) => self.add_literal(&literal.to_string()),
                TokenTree::Group(group) if is_doc_comment(&group) => {}
                TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                    if is_printed {
                        self.add_variants(group.stream());
                    }
                    self.add_code(group.stream(), false);
                    is_printed = false;
                }
                TokenTree::Group(group) => self.add_code(group.stream(), is_printed),
                TokenTree::Punct(sign) if sign.as_char() == ';' => is_printed = false,
                TokenTree::Punct(_) | TokenTree::Ident(_) => {}
            }
        }
    }

    /// Adds the words of a string, without the variables' names in its placeholders.
    fn add_literal(&mut self, literal: &str) {
        let Some((_prefix, string)) = literal.split_once('"') else {
            return;
        };
        let string = string.replace("\\n", " ");
        let mut parts = string.split('{');
        self.add_text(parts.next().unwrap_or_default());
        for after_brace in parts {
            self.add_text(without_variable(after_brace));
        }
    }

    /// Adds the variants in an enum's body, each of which is printed as several words.
    fn add_variants(&mut self, body: TokenStream) {
        let mut is_at_variant = true;
        for token in body {
            match token {
                TokenTree::Punct(sign) if sign.as_char() == ',' => is_at_variant = true,
                TokenTree::Ident(name) if is_at_variant => {
                    let name = name.to_string();
                    // The body may be a struct's, whose fields begin in lower case.
                    if name.starts_with(char::is_uppercase) {
                        self.add_text(&split_camel_case(&name));
                    }
                    is_at_variant = false;
                }
                _ => {}
            }
        }
    }

    fn add_text(&mut self, text: &str) {
        for word in text.split(|c: char| !c.is_ascii_alphanumeric()) {
            if word.starts_with(|c: char| c.is_ascii_alphabetic()) {
                self.0.insert(word.to_ascii_lowercase());
            }
        }
    }
}

/// A doc comment is parsed as the attribute `#[doc = "…"]`.
fn is_doc_comment(group: &proc_macro2::Group) -> bool {
    let first = group.stream().into_iter().next();
    group.delimiter() == Delimiter::Bracket
        && matches!(first, Some(TokenTree::Ident(name)) if name == "doc")
}

fn is_sign_of_printing(token: &TokenTree) -> bool {
    match token {
        TokenTree::Ident(name) => SIGNS_OF_PRINTING.iter().any(|sign| name == sign),
        TokenTree::Group(group) if group.delimiter() != Delimiter::Brace => {
            let mut inside = group.stream().into_iter();
            inside.any(|token| is_sign_of_printing(&token))
        }
        _ => false,
    }
}

/// Cuts the variable's name off the text that follows the opening brace of a placeholder.
fn without_variable(after_brace: &str) -> &str {
    after_brace.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_')
}

fn split_camel_case(name: &str) -> String {
    let mut split = String::new();
    for c in name.chars() {
        if c.is_ascii_uppercase() && !split.ends_with(|last: char| last.is_ascii_uppercase()) {
            split.push(' ');
        }
        split.push(c);
    }
    split
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut words = Words::default();
    for directory in ["src", "crates"] {
        words.add_path(Path::new(directory))?;
    }
    let list = Vec::from_iter(words.0).join(" ");
    fs::write(Path::new(&env::var("OUT_DIR")?).join("words.txt"), list)?;
    Ok(())
}
