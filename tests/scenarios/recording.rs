//! The trace's files, and outputs that are full, blocked or gone. No kernel differs in these.

use std::fs;

use crate::harness::prelude::*;

const STALL: &str = "mark stalled; card stall_qpn \"$(qp 0 qpn)\"; qp 0 post 5";
const WATCH: &str = "--attach none --stall-after 500ms";

/// Half a second to be stalled, an interval on either side, and starting a command.
#[track_caller]
fn assert_found_on_time(run: &Run, mark: &str) {
    let took = run.seconds_between("stalled", mark);
    assert!(took <= 1.5, "the finding came after {took:.2}s");
}

fn files_in(run: &Run, directory: &str) -> Vec<String> {
    let entries = fs::read_dir(run.dir.join(directory)).expect("the directory is there");
    let mut names: Vec<_> = entries
        .flatten()
        .map(|entry| format!("{directory}/{}", entry.file_name().display()))
        .collect();
    names.sort();
    names
}

/// One QP stalls for a while, long after the start and long before the end; seven stay busy.
fn rotated(kernel: Kernel) -> Run {
    MLX5.run(kernel, &format!(r#"
        mkdir pieces
        start_load qps=8
        load pump 20
        TRACE=pieces/t.jsonl start_watch {WATCH} --interval 50ms --max-size 512KiB
        await 60 test ! -e pieces/t.jsonl
        {STALL}
        await_finding no-completions
        nap 0.2
        mend_card
        await_outcome recovered
        later=$(printf 'pieces/t.%04d.jsonl' $(($(head -qn1 pieces/* | jq -s 'map(.piece) | max') + 9)))
        await 60 test -e $later
        stop_watch
    "#))
}

scenarios! {
    on [linux_6_12];

    fn full_disk_delays_no_finding_and_loses_nothing_that_was_written(kernel) {
        let run = MLX5.run(kernel, &format!(r#"
            disk=$(mktemp -d)
            mount -t tmpfs -o size=2m - $disk
            start_load qps=2
            qp 1 pump 20
            TRACE=$disk/t.jsonl start_watch {WATCH}
            nap 1
            cp $disk/t.jsonl before
            cat /dev/zero >$disk/filler 2>/dev/null || true
            await 10 holds watch.err 'No space left'
            {STALL}
            await_finding no-completions
            rm $disk/filler
            await 10 holds watch.err 'can be written again'
            nap 1
            stop_watch
            cp -r $disk pieces
            umount $disk
        "#));
        assert_found_on_time(&run, "no-completions");
        assert_has!(run.report("watch").summary["coverage"], {"sampling_gaps": 0});
        assert!(run.text("pieces/t.jsonl").starts_with(&run.text("before")));
        let replay = run.replay("pieces");
        assert_has!(replay.only_finding(), {"verdict": "no-completions", "lqpn": run.load_qpn(0)});
        assert!(replay.summary["coverage"]["dropped_records"].as_u64() > Some(0));
    }

    /// Nobody opens the trace's FIFO, and standard output and error go to one that is full.
    fn blocked_outputs_delay_no_finding_and_do_not_hold_up_the_end(kernel) {
        let run = MLX5.run(kernel, &format!(r#"
            fifos=$(mktemp -d)
            mkfifo $fifos/{{trace,text}}
            exec 7<>$fifos/text
            head -c 65536 /dev/zero >&7
            start_load
            qptrace watch {WATCH} -o $fifos/trace --ready-file ready --on-finding ': >called' >&7 2>&7 &
            watch_pid=$!
            await 30 test -e ready
            {STALL}
            await 10 test -e called
            mark called
            kill $watch_pid
            await_watch 20
        "#));
        assert_found_on_time(&run, "called");
        assert_eq!(run.status("watch"), 1);
    }

    fn closed_pipe_ends_neither_the_watch_nor_its_trace(kernel) {
        let run = MLX5.run(kernel, &format!(r#"
            start_load
            exec 7> >(:)
            wait $!
            qptrace watch {WATCH} --json -o watch.jsonl --ready-file ready >&7 2>&7 &
            watch_pid=$!
            await 30 test -e ready
            {STALL}
            nap 1.5
            mend_card
            nap 0.6
            stop_watch
        "#));
        let replay = run.replay("watch.jsonl");
        assert_has!(replay.only_finding(), {"verdict": "no-completions", "outcome": "recovered"});
        assert_has!(replay.summary, {"ended_cleanly": true});
        assert_eq!(run.status("watch"), 1);
    }

    fn trace_is_private_and_nothing_is_overwritten_unasked_or_through_another_users_link(kernel) {
        let run = MLX5.run(kernel, r#"
            umask 0
            echo precious | tee kept.jsonl >forced.jsonl
            record refused qptrace watch --attach none -o kept.jsonl -- touch ran
            record forced qptrace scan --stall-after 100ms -o forced.jsonl --force
            record new qptrace scan --stall-after 100ms -o new.jsonl
            stat -c %a forced.jsonl new.jsonl >modes
            mknod "$TMPDIR/disk" b 240 0
            record disk qptrace scan -o "$TMPDIR/disk" --force
            rm "$TMPDIR/disk"

            place=$(mktemp -d)
            mkdir -m 777 $place/open
            chmod 755 $place
            echo precious >$place/kept
            as_nobody ln -s $place/kept $place/open/file
            as_nobody ln -s $place $place/open/folder
            ln -s open/folder $place/ours
            number=0
            for path in $place/{open/file,open/folder/kept,ours/kept}; do
                record link$((number++)) qptrace scan -o $path --force
                record link$((number++)) qptrace report new.jsonl -o $path --force
                record link$((number++)) qptrace watch --attach none --textfile $path -- true
            done
            record link$((number++)) qptrace watch --attach none --ready-file $place/open/file -- true
            record link$((number++)) qptrace scan -o $place/open/folder/new/
            as_nobody mkfifo $place/open/pipe
            record link$((number++)) qptrace scan -o $place/open/pipe
            { cat $place/kept; ls $place; } >left
        "#);
        assert_eq!((run.status("refused"), run.text("kept.jsonl")), (2, "precious\n".into()));
        assert!(run.said("refused").contains("--force") && !run.dir.join("ran").exists());
        assert_eq!(run.text("modes"), "600\n600\n");
        run.replay("forced.jsonl").assert_healthy();
        assert!(run.status("disk") == 2 && run.said("disk").contains("is a disk"), "{}", run.said("disk"));
        for name in (0..12).map(|number| format!("link{number}")) {
            assert!(run.status(&name) == 2 && run.said(&name).contains("of user 65534"), "{name}: {}", run.said(&name));
        }
        assert_eq!(run.text("left"), "precious\nkept\nopen\nours\n");
    }

    fn rotated_trace_stays_within_its_size_and_keeps_the_first_finding(kernel) {
        let run = rotated(kernel);
        let size: usize = files_in(&run, "pieces").iter().map(|name| run.text(name).len()).sum();
        assert!((256 << 10..=512 << 10).contains(&size), "{size} bytes");
        let found = json!({"verdict": "no-completions", "lqpn": run.load_qpn(0), "outcome": "recovered"});
        let (live, replay) = (run.report("watch"), run.replay("pieces"));
        assert_eq!(replay.finding(found.clone())["time"], live.finding(found)["time"]);
        let said = run.on_host(&["report", "pieces"]).stderr;
        assert!(String::from_utf8_lossy(&said).contains("rotated away"));
    }

    fn every_piece_opens_alone_with_all_the_queues(kernel) {
        let run = rotated(kernel);
        let queues = run.report("watch").queues(json!({})).len();
        for name in files_in(&run, "pieces") {
            let piece = run.replay(&name);
            assert!([1, 3].contains(&piece.status), "{name}");
            assert_eq!(piece.queues(json!({})).len(), queues, "{name}");
        }
    }

    fn the_services_command_records_by_host_and_time_and_attaches_nothing(kernel) {
        let run = MLX5.run(kernel, &format!(r#"
            start_load
            start_service
            footprint >footprint
            {STALL}
            await 10 holds watch.out 'no completions'
            stop_watch
        "#));
        let replay = run.replay("logs");
        assert_has!(replay.only_finding(), {"verdict": "no-completions"});
        let [host, started] = ["host", "started"].map(|name| replay.summary[name].as_str().expect("text"));
        let started = started.replace(['-', ':', '.'], "");
        assert_eq!(files_in(&run, "logs"), ["index", "jsonl.zst"].map(|end| format!("logs/qptrace-{host}-{started}.{end}")));
        assert!(run.text("metrics/qptrace.prom").contains("qptrace_stalls_total"));
        assert!(!["kprobe", "link"].iter().any(|kind| run.text("footprint").contains(kind)));
    }
}
