//! Prints the words that make a line worth parsing, one to a line, for `cargo xtask bench explain`.

fn main() {
    for word in qptrace_explain::anchors() {
        println!("{word}");
    }
}
