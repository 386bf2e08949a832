//! The machine around the adapter: PCIe, the IOMMU and NMIs.

use super::advice;
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Action, Rule, Sign, aside, detail, echo, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, Layer, device, pci_slot};

/// Mellanox's PCI vendor id.
const MELLANOX: &str = "15b3";

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(PcieAer, "severity=", r"PCIe Bus Error: severity={severity=Correct\w+}(, type={layer:t})?").with(Fact::Class, "corrected"),
    // The kernel resets the link after a fatal error, whatever the driver does.
    event(PcieAer, "(Fatal)", r"PCIe Bus Error: severity={severity=Uncorrect\w+ \(Fatal\)}(, type={layer:t})?").with(Fact::Class, "uncorrected").sign_of(Sign::Fatal),
    event(PcieAer, "severity=", r"PCIe Bus Error: severity={severity=Uncorrect\w+( \([\w-]+\))?}(, type={layer:t})?").with(Fact::Class, "uncorrected"),
    echo(PcieAer, "AER:", r"AER: (Multiple )?Correct\w+ error (message )?received(:| from) ({source_pci:p}|id={source_id:x})").with(Fact::Class, "corrected"),
    echo(PcieAer, "AER:", r"AER: (Multiple )?Uncorrect\w+ \([\w-]+\) error (message )?received(:| from) ({source_pci:p}|id={source_id:x})").with(Fact::Class, "uncorrected"),
    echo(PcieAer, "containment", r"DPC:? containment event, status: ?{dpc_status:x}").with(Fact::Class, "uncorrected"),
    event(PcieAer, "aer_layer=", r"aer_layer={layer:t}, aer_agent"),
    detail(PcieAer, "aer_status:", r"aer_status: {error_status:x}, aer_mask: {error_mask:x}"),
    aside(PcieAer, "status/mask", r"device \[{vendor_id:x}:{device_id:x}\] error status/mask={error_status:x}/{error_mask:x}"),
    aside(PcieAer, "(First)", r"\[ ?%d\] {first_error=[\w ]{1,30}} \(First\)"),
    aside(PcieAer, "recovery", r"AER: {outcome=[Dd]evice recovery (failed|successful)}"),
    aside(PcieAer, "AER: DPC: pciehp", r"TLP Header|unmasked uncorrectable|subordinate device reset failed|can't recover|link has been reset|Slot\(%s\): Link Down"),

    event(PcieEeh, "EEH:", r"EEH: (Frozen PHB#{phb:x}-PE#{pe:x}|Frozen PE#{pe:x} on PHB#{phb:x}|PHB#{phb:x} failure) detected"),
    echo(PcieEeh, "EEH:", r"EEH: (Detected PCI bus error on|Recovering) PHB#{phb:x}(-PE#{pe:x})?"),
    detail(PcieEeh, "EEH:", r"EEH: This PCI device has failed {failures:d} times"),
    detail(PcieEeh, "EEH:", r"EEH: ({outcome=Recovery successful|Unable to recover}|PHB#%s has failed .{0,50}{outcome=permanently disabled})"),
    aside(PcieEeh, "EEH:", r"PCI {pci:p}(\):|#%x: EEH:) Invoking {driver=\w+}->|EEH: \[%s\] %s \[{driver:w}\]|EEH: of node={pci:p}|EEH: PCI device/vendor: {device_id=[0-9a-f]{4}}{vendor_id=[0-9a-f]{4}}"),

    event(IommuFault, "AMD-Vi", r"Event logged \[{fault=IO_PAGE_FAULT|RMP_PAGE_FAULT|INVALID_DEVICE_REQUEST|ILLEGAL_DEV_TABLE_ENTRY|IOTLB_INV_TIMEOUT}( device={pci:p})?( domain={iommu_domain:x})?( pasid=%x)?( address={fault_address:x})?( flags={flags:x})?"),
    event(IommuFault, "DMAR INTR-REMAP", r"\[{access=DMA Read|DMA Write|INTR-REMAP}[^\]]*\] Request device \[{pci=[0-9a-fx:.]{7,18}}\]( PASID %x)? fault (addr {fault_address:x}|index {fault_index:x})( (DMAR:)?\[fault reason {fault_reason:x}\]( {fault=[\w /-]{1,60}})?)?"),
    aside(IommuFault, "DMAR", r"DMAR: ?\[fault reason {fault_reason:x}\] {fault:t}"),
    event(IommuFault, "arm-smmu", r"Unhandled context fault: fsr=%x, iova={fault_address:x}"),
    event(IommuFault, "arm-smmu", r"event: {fault=F_\w+} client: {pci:p}( sid: %x ssid: %x iova: {fault_address:x})?"),
    event(IommuFault, "arm-smmu", r"arm-smmu-v3 %s event {fault=0x1[0-3]} received"),
    Rule::new(Action::Suppressed(IommuFault), "suppressed", r"(dmar_fault|amd_iommu_report_page_fault): {suppressed_callbacks:d} callbacks suppressed"),

    event(UnknownNmi, "Uhhuh", r"Uhhuh\. NMI received for unknown reason {nmi_reason:x}( on CPU {cpu:d})?"),
    event(UnknownNmi, "NMI:", r"NMI: {source=PCI system error \(SERR\)|IOCK error} .{0,20}for reason {nmi_reason:x} on CPU {cpu:d}"),
    aside(UnknownNmi, "Dazed strange", r"Dazed and confused|Do you have a strange power saving mode"),
];

/// A card's virtual functions spill into the other slots of its bus. Only the root bus is shared.
fn same_card(slot: &str, other: &str) -> bool {
    let bus = |slot| str::rsplit_once(slot, ':').map(|(bus, _)| bus);
    slot == other || bus(slot) == bus(other) && bus(slot).is_some_and(|bus| !bus.ends_with("00"))
}

/// Ties an event to an RDMA adapter, or to another device, by the address or driver that it names.
fn attribute(reading: &mut Reading) {
    let facts = &reading.facts;
    let addresses = facts.texts(Fact::Pci).chain(facts.texts(Fact::SourcePci));
    let slots: Vec<String> = addresses
        .map(|pci| pci_slot(&pci.replace("0x", "")).to_owned())
        .collect();
    let adapters = &reading.boot.adapters;
    let is_on_adapter = adapters
        .iter()
        .filter_map(|adapter| adapter.text(Fact::Pci))
        .any(|pci| slots.iter().any(|slot| same_card(slot, pci_slot(pci))));
    let names_only_a_port = facts.has(Fact::PortPci)
        && !facts.has(Fact::Pci)
        && facts
            .texts(Fact::SourcePci)
            .all(|source| facts.is(Fact::PortPci, source));
    // An address rules the adapters out only if the log shows where they are.
    let is_in_another_slot = !slots.is_empty() && !names_only_a_port && !adapters.is_empty();
    if is_on_adapter || device::names_rdma_device(facts) || facts.is(Fact::VendorId, MELLANOX) {
        reading.concern = Concern::Rdma;
    } else if facts.has(Fact::Driver) || is_in_another_slot {
        reading.rule_out_rdma(Likely);
    } else {
        reading.concern = Concern::Unknown;
        if !reading
            .episode()
            .any(|other| device::names_rdma_device(&other.facts))
        {
            reading.note("The log does not show whether this concerns an RDMA adapter.");
        }
    }
}

pub fn aer(reading: &mut Reading) {
    reading.say("a PCIe error[ on {pci*}][ at port {port_pci*}][: {severity}][, {layer}][, {first_error}][; {outcome}]");
    attribute(reading);
    if reading.facts.is(Fact::Class, "corrected") {
        reading.layer = Layer::Minor;
        reading.note("The link corrected this by itself, and no data was lost. Many of them mean a marginal link.");
        if reading.concern == Concern::Unknown {
            reading.concern = Concern::Other;
        }
        return reading.suggest(
            "See how fast they add up: cat /sys/bus/pci/devices/{pci|ADDRESS}/aer_dev_correctable",
        );
    }
    if reading.concern != Concern::Other {
        reading.confidence = Likely;
    }
    reading.note("An uncorrected PCIe error cuts the device off. The card, its slot, a riser or the port can be at fault.");
    reading.suggest("See what is below the port: ls /sys/bus/pci/devices/{port_pci}");
    advice::lost_card(reading);
}

pub fn eeh(reading: &mut Reading) {
    reading.say("EEH froze a PCI device[ ({pci})][ on PHB {phb}][, PE {pe}][: {outcome*}]");
    attribute(reading);
    reading.note("The platform isolates a device after a bad DMA or a PCIe error. Its reads return all ones until it is reset.");
    reading.suggest("Read the platform's error log for this PHB, which holds the reason.");
    reading.suggest_disruptive(
        "If it recurs, update the adapter's firmware, then reseat or replace the card.",
    );
}

pub fn iommu(reading: &mut Reading) {
    reading.say("the IOMMU blocked an access[ by {adapter}][ to {fault_address*}][ ({fault})]");
    attribute(reading);
    if reading.concern == Concern::Rdma {
        reading.blame(Victim, Possible);
    }
    reading.note("The device used an address that was not mapped for it. Usually a driver or consumer unmapped a buffer too early, or the IOMMU's driver is at fault.");
    reading.suggest("Note the IOMMU's mode and the last kernel that worked: cat /proc/cmdline");
    reading.suggest_disruptive("To narrow it down, boot once with iommu=pt. That hides the fault and removes the protection, so a stray write would corrupt memory.");
}

pub fn nmi(reading: &mut Reading) {
    reading
        .say("unknown NMIs[ (reason {nmi_reason*})], which suggest a PCIe or other hardware error");
    reading.concern = Concern::Unknown;
    reading.note("An NMI names no device. Many servers raise one for a PCIe error, and the BMC records which.");
    advice::read_bmc_log(reading);
}
