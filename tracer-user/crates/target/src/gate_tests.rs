use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::paging::FIXED_DIRECT_MAP;

const TOP_TABLE: u64 = 0xffff_ffff_8200_0000;
const DIRECT_MAP_VARIABLE: u64 = 0xffff_ffff_8300_0000;
const VMALLOC: u64 = 0xffff_c900_0000_0000;
const RAM_END: u64 = 0x4000_0000;
const BAR: u64 = 0xfe00_0000;

/// Remembers every address that got past the gate.
#[derive(Default)]
struct Machine {
    words: HashMap<u64, u64>,
    touched: RefCell<Vec<Span>>,
}

impl KernelMemory for Machine {
    fn platform(&self) -> Platform {
        Platform {
            arch: &crate::arch::X86_64,
            page: crate::PageSize::KIB_4,
        }
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        let len = into.len();
        self.touched.borrow_mut().push(Span { address, len });
        for (index, byte) in into.iter_mut().enumerate() {
            let at = address.0 + index as u64;
            *byte = self.words.get(&(at & !7)).unwrap_or(&0).to_le_bytes()[at as usize % 8];
        }
        Ok(())
    }
}

/// vmalloc's first page is RAM that holds 7, and its second is a card's registers.
fn gate(direct_map: u64, levels: u64) -> RamGate<Machine> {
    let mut words = HashMap::from([(DIRECT_MAP_VARIABLE, direct_map), (direct_map + 0x9000, 7)]);
    let mut table = TOP_TABLE;
    for level in (1..levels).rev() {
        let index = VMALLOC >> (12 + 9 * level) & 511;
        words.insert(table + index * 8, (level * PAGE) | PRESENT);
        table = direct_map + level * PAGE;
    }
    words.extend([(table, 0x9000 | PRESENT), (table + 8, BAR | PRESENT)]);
    let kallsyms =
        format!("{TOP_TABLE:x} D init_top_pgt\n{DIRECT_MAP_VARIABLE:x} D page_offset_base\n");
    let symbols = Symbols::parse(kallsyms.as_bytes(), &SYMBOLS, &[]);
    let machine = Machine {
        words,
        ..Machine::default()
    };
    let iomem = "00001000-3fffffff : System RAM\nfe000000-feffffff : 0000:00:03.0\n";
    RamGate::new(machine, system_ram(iomem), &symbols).unwrap()
}

#[test]
fn vmalloc_ram_is_read_and_an_ioremap_beside_it_is_not() {
    for (direct_map, levels) in [(FIXED_DIRECT_MAP, 4), (0xff11_0000_0000_0000, 5)] {
        let gate = gate(direct_map, levels);
        let memory: &dyn KernelMemory = &gate;
        let read = |address| memory.pointer(KernelAddress(address)).map(|word| word.0);
        assert_eq!(read(VMALLOC), Ok(7));
        assert_eq!(read(VMALLOC + PAGE), Err(ReadError::NotRam));
        assert_eq!(read(VMALLOC + PAGE - 4), Err(ReadError::NotRam));
        assert_eq!(read(VMALLOC + 2 * PAGE), Err(ReadError::Unmapped));
        assert_eq!(read(0x1000), Err(ReadError::NotRam));
        let (addresses, mut words) = ([VMALLOC + PAGE, VMALLOC, direct_map + 0x9000], [0; 3]);
        assert_eq!(memory.gather(&addresses, &mut words), [0]);
        assert_eq!(words[1..], [7, 7]);
    }
}

#[test]
fn hidden_addresses_are_no_ram() {
    assert_eq!(system_ram("00000000-00000000 : System RAM\n"), []);
}

proptest! {
    #![proptest_config(qptrace_testing::seeded())]

    #[test]
    fn nothing_but_ram_and_images_is_ever_touched(
        spans in prop::collection::vec((
            prop::sample::select(vec![
                0, VMALLOC, FIXED_DIRECT_MAP, FIXED_DIRECT_MAP + RAM_END, FIXED_DIRECT_MAP + BAR,
                IMAGES.start, IMAGES.end, u64::MAX,
            ]),
            -9000..9000i64,
            1..9000usize,
        ), 1..6)
    ) {
        let gate = gate(FIXED_DIRECT_MAP, 4);
        let spans: Vec<_> = spans
            .into_iter()
            .map(|(near, by, len)| Span { address: KernelAddress(near.wrapping_add_signed(by)), len })
            .collect();
        let (mut bytes, mut results) = (vec![0; spans.iter().map(|span| span.len).sum()], vec![]);
        gate.read_batch(&spans, &mut bytes, &mut results);
        prop_assert_eq!(results.len(), spans.len());
        let words: Vec<_> = spans.iter().flat_map(|span| [span.address.0, span.address.0 & !7]).collect();
        gate.gather(&words, &mut words.clone());
        for span in gate.raw.touched.take() {
            let allowed = [IMAGES, FIXED_DIRECT_MAP + PAGE..FIXED_DIRECT_MAP + RAM_END];
            let last = span.address.0 + span.len as u64 - 1;
            prop_assert!(allowed.iter().any(|r| r.contains(&span.address.0) && r.contains(&last)));
        }
    }
}
