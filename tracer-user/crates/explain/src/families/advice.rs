//! Next steps that several families give.

use crate::diagnosis::reading::Reading;

/// For firmware that has crashed or does not answer.
pub fn failed_firmware(reading: &mut Reading) {
    reading.suggest("Keep this log for the vendor, with the firmware version[ ({fw_version})]. Tools that query the adapter, such as ibstat and rdma, may hang now.");
    reading.suggest_disruptive("Drain the node, then reset the adapter or power-cycle the node. If it comes back, update the firmware.");
}

/// For firmware that answers, and refuses what the driver asks.
pub fn compare_versions(reading: &mut Reading) {
    reading.suggest(
        "Compare the driver's and firmware's versions with the vendor's list of supported pairs.",
    );
}

pub fn read_bmc_log(reading: &mut Reading) {
    reading.suggest("Read the BMC's event log for PCIe and power errors: ipmitool sel elist");
}

/// For a card that does not answer on PCIe.
pub fn lost_card(reading: &mut Reading) {
    read_bmc_log(reading);
    reading.suggest("See whether the card is still listed; (rev ff) means that it does not answer: lspci[ -s {pci}]");
    reading.suggest_disruptive(
        "Power the node off and on. If it recurs, reseat the card or try another slot.",
    );
}

/// For a device that may have run out of queues or memory keys.
pub fn count_resources(reading: &mut Reading) {
    reading
        .suggest("See how many queues and memory regions the device holds now: rdma resource show");
}
