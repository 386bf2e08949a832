//! Whole dumps of a few pages, for the kernels and the notes that the rig cannot make.

use std::os::unix::fs::FileExt;

use qptrace_trace::BootTime;
use tempfile::NamedTempFile;

use super::*;
use crate::PageSize;
use crate::arch::made_up::platforms;

const IMAGE_MAP: u64 = 0xffff_ffff_8000_0000;
const FRAMES: u64 = 5;
const TEXT: &str = "ib0: transmit timeout";

/// The image's first byte in RAM, which is all that the dumps hold. The second huge page starts there.
fn base(size: PageSize) -> u64 {
    size.bytes() * size.bytes() / 8
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Page tables that map the image, the log's variables, and its buffer with one message.
fn ram(size: PageSize) -> Vec<u8> {
    let page = size.bytes();
    let base = base(size);
    let mut ram = vec![0; (FRAMES * page) as usize];
    let mut put = |at: u64, bytes: &[u8]| ram[at as usize..][..bytes.len()].copy_from_slice(bytes);
    if size == PageSize::KIB_4 {
        put(511 * 8, &words(&[(base + page) | 1]));
        put(page + 510 * 8, &words(&[(base + 2 * page) | 1]));
        put(2 * page, &words(&[base | 0x81]));
    } else {
        put(63 * 8, &words(&[(base + page) | 1]));
        put(page + 8188 * 8, &words(&[base | 0x81]));
    }
    put(3 * page, &words(&[IMAGE_MAP + 4 * page, page, 0, 48]));
    let lengths = 48 | (TEXT.len() as u64) << 16 | 4 << 61;
    put(4 * page, &words(&[5, lengths]));
    put(4 * page + 16, TEXT.as_bytes());
    ram
}

/// As early RHEL 7 words it, with no `NUMBER(phys_base)`.
fn rhel_7_info(platform: Platform) -> String {
    let page = platform.page.bytes();
    let [buffer, len, first, next] = [0, 8, 16, 24].map(|offset| IMAGE_MAP + 3 * page + offset);
    format!(
        "OSRELEASE=3.10.0-327.el7.x86_64\nPAGESIZE={page}\nSYMBOL(init_level4_pgt)={IMAGE_MAP:x}\n\
         SYMBOL(log_buf)={buffer:x}\nSYMBOL(log_buf_len)={len:x}\n\
         SYMBOL(log_first_idx)={first:x}\nSYMBOL(log_next_idx)={next:x}\nSIZE(log)=16\n\
         OFFSET(log.ts_nsec)=0\nOFFSET(log.len)=8\nOFFSET(log.text_len)=10\n\
         OFFSET(log.dict_len)=12\n"
    )
}

/// Writes a device's dump of this size, as a hole, and then VMCOREINFO. Returns their length.
fn write_notes(file: &File, start: u64, device_dump: u32, info: &str) -> u64 {
    let mut place = start;
    let notes = [
        ("LINUX\0\0\0", device_dump, ""),
        ("VMCOREINFO\0", info.len() as u32, info),
    ];
    for (name, len, contents) in notes {
        let mut note = [name.len() as u32, len, 0].map(u32::to_le_bytes).concat();
        note.extend(name.bytes());
        note.resize(note.len().next_multiple_of(4), 0);
        let whole = note.len() as u64 + u64::from(len.next_multiple_of(4));
        note.extend(contents.bytes());
        file.write_all_at(&note, place).unwrap();
        place += whole;
    }
    place - start
}

fn elf(platform: Platform, device_dump: u32, info: &str) -> NamedTempFile {
    let page = platform.page.bytes();
    let base = base(platform.page);
    let dump = NamedTempFile::new().unwrap();
    let notes = write_notes(dump.as_file(), page, device_dump, info);
    let (ram_at, size) = (page + notes, FRAMES * page);
    let kind_and_machine = 4 | u64::from(platform.arch.elf_machine) << 16;
    let headers = [
        b"\x7fELF\x02\x01\x01\0".to_vec(),
        words(&[0, kind_and_machine, 0, 64, 0, 56 << 48, 2]),
        words(&[4, page, 0, 0, notes, notes, 0]),
        words(&[1, ram_at, IMAGE_MAP, base, size, size, 0]),
    ];
    dump.as_file().write_all_at(&headers.concat(), 0).unwrap();
    dump.as_file()
        .write_all_at(&ram(platform.page), ram_at)
        .unwrap();
    dump
}

/// In makedumpfile's format, with its pages stored as they are.
fn compressed(platform: Platform, device_dump: u32, info: &str) -> NamedTempFile {
    let page = platform.page.bytes();
    let base = base(platform.page);
    let dump = NamedTempFile::new().unwrap();
    let put = |at: u64, bytes: &[u8]| dump.as_file().write_all_at(bytes, at).unwrap();
    let notes = write_notes(dump.as_file(), 2 * page, device_dump, info);
    let header_blocks = 1 + notes.div_ceil(page);
    put(0, compressed::MAGIC);
    put(272, platform.arch.machine.as_bytes());
    put(424, &words(&[page << 32, header_blocks | 2 << 32]));
    put(page, &words(&[base, 0, 0, 0, 0, 0, 2 * page, notes]));
    let bitmaps = (1 + header_blocks) * page;
    for bitmap in [bitmaps, bitmaps + page] {
        put(bitmap + base / page / 8, &[(1 << FRAMES) - 1]);
    }
    let (descriptors, pages) = (bitmaps + 2 * page, bitmaps + 3 * page);
    for frame in 0..FRAMES {
        let descriptor = words(&[pages + frame * page, page, 0]);
        put(descriptors + frame * 24, &descriptor);
    }
    put(pages, &ram(platform.page));
    dump
}

#[track_caller]
fn assert_log_is_read(platform: Platform, device_dump: u32, info: &str) {
    for file in [
        elf(platform, device_dump, info),
        compressed(platform, device_dump, info),
    ] {
        let (messages, failure) = Dump::open(file.path()).unwrap().log();
        assert!(failure.is_none(), "{failure:?}");
        let expected = Message {
            t: BootTime(5),
            level: 4,
            text: TEXT.to_owned(),
        };
        assert_eq!(messages, [expected]);
    }
}

#[test]
fn the_log_of_rhel_7_is_read_with_or_without_phys_base() {
    let [platform, _] = platforms();
    let info = rhel_7_info(platform);
    assert_log_is_read(platform, 0, &info);
    let base = base(platform.page);
    assert_log_is_read(platform, 0, &format!("{info}NUMBER(phys_base)={base}\n"));
}

#[test]
fn a_dump_with_large_pages_is_read_in_either_format() {
    let [_, platform] = platforms();
    assert_log_is_read(platform, 0, &rhel_7_info(platform));
}

#[test]
fn a_dump_of_an_unknown_architecture_is_refused_as_that() {
    let [platform, _] = platforms();
    let info = rhel_7_info(platform);
    let changes: [(_, u64, &[u8]); 3] = [
        (
            elf(platform, 0, &info),
            18,
            &object::elf::EM_S390.to_le_bytes(),
        ),
        (compressed(platform, 0, &info), 272, b"s390x\0"),
        (compressed(platform, 0, &info), 272, b"Unknown"),
    ];
    for (file, offset, machine) in changes {
        file.as_file().write_all_at(machine, offset).unwrap();
        let error = Dump::open(file.path()).err().unwrap().to_string();
        assert!(
            error.contains("another architecture than x86-64"),
            "{error}"
        );
    }
}

#[test]
fn a_devices_large_dump_among_the_notes_is_stepped_over() {
    let [platform, _] = platforms();
    assert_log_is_read(platform, 300 << 20, &rhel_7_info(platform));
}

#[test]
fn a_dump_that_ends_within_its_notes_is_truncated() {
    let [platform, _] = platforms();
    let file = elf(platform, 300 << 20, &rhel_7_info(platform));
    file.as_file().set_len(1 << 20).unwrap();
    let error = Dump::open(file.path()).err().unwrap();
    assert_eq!(error.downcast_ref(), Some(&TRUNCATED));
}
