//! Reads of kernel memory reach RAM and nothing else: reading a dead card can panic a node.

use std::path::PathBuf;
use std::sync::LazyLock;

use vm_tests::host;

use crate::harness::prelude::*;

/// Reads through qptrace's own gate and eBPF reader. A guest runs it from the host's files.
static PEEK: LazyLock<PathBuf> =
    LazyLock::new(|| host::build_example("peek").expect("peek builds"));

fn peeks(kernel: Kernel) -> Run {
    let script = r#"
        record ram "$peek" "$(card ram_address)" 15
        record bar "$peek" "$(card bar_address)" 4
    "#;
    MLX5.run(kernel, &format!("peek='{}'\n{script}", PEEK.display()))
}

scenarios! {
    fn ordinary_memory_is_read(kernel) {
        let run = peeks(kernel);
        let expected: String = b"ordinary memory".iter().map(|byte| format!("{byte:02x}")).collect();
        let printed: String = run.text("ram.out").split_whitespace().collect();
        assert!(printed.contains(&expected), "{printed}");
        assert_eq!(run.status("ram"), 0);
    }

    fn read_of_the_cards_bar_is_refused(kernel) {
        let run = peeks(kernel);
        assert_eq!(run.status("bar"), 2);
        assert_eq!(run.text("bar.out"), "");
        assert!(run.text("bar.err").contains("not RAM"));
    }
}
