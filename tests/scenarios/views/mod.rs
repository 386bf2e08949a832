//! What qptrace hands on, given to the programs that people open it with.

#![allow(clippy::unwrap_used, reason = "a panic here is a failed test")]

mod browser;
mod exports;
mod fleet;
mod history;
mod metrics;
mod page;
mod top;

use crate::harness::prelude::*;

/// It would be markup in a page and a formula in a spreadsheet, and it names a peer and a key.
const HOSTILE: &str =
    "=1+1 </title><img src=x onerror=alert(1)> gpu17 to 198.51.100.9 rkey 0xc0ffee qpn 0x1a2b";

/// Enhanced IPoIB's queue 1 stalls under traffic on the host gpu17, until the watchdog fires.
fn stalled_ipoib(kernel: Kernel) -> Run {
    ENHANCED.then_reboot().run(
        kernel,
        &format!(
            r#"
            hostname gpu17
            send_on_txq ib0 1
            mkdir live ended
            umask 077
            start_watch --textfile "$OUT/ended/qptrace.prom"
            for _ in {{1..10}}; do broadcast 100; nap 0.2; done
            card stall_sqn -1
            broadcast 1500 &
            await_finding no-completions
            await 5 holds ended/qptrace.prom '^qptrace_ongoing_findings'
            cp ended/qptrace.prom live/
            stat -c %a ended/qptrace.prom >mode
            echo '{HOSTILE}' >/dev/kmsg
            await_finding tx-timeout 30
            nap 1
            stop_watch
            dmesg >vmcore-dmesg.txt
            record unwritable qptrace watch --textfile /proc/qptrace.prom
            chmod -R a+rX .
            "#
        ),
    )
}

/// What qptrace prints on the host, where it must exit with status 1 for its findings.
#[track_caller]
fn printed(run: &Run, args: &[&str]) -> String {
    let output = run.on_host(args);
    assert_eq!(
        output.status.code(),
        Some(1),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}
