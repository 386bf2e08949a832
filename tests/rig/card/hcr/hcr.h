/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the InfiniHost and the ConnectX-3 have in common: one command register
 * (the HCR), most commands, and contexts kept in memory that the host lends.
 * Their drivers choose each object's number.
 */
#ifndef VHCA_HCR_H
#define VHCA_HCR_H

#include "../vhca.h"

#define HCR_ENTRY_SIZE 32 /* of a CQE and of an EQE */
#define ERROR_BUFFER 0x1f000 /* in BAR 0 */
#define ERROR_BUFFER_WORDS 16

enum {
	QUERY_LIMITS = 0x3,
	QUERY_FIRMWARE = 0x4,
	START_ADAPTER = 0x7,
	CREATE_MR = 0xd,
	DESTROY_MR = 0xf,
	ROUTE_EVENTS = 0x12,
	CREATE_EQ = 0x13,
	DESTROY_EQ = 0x14,
	CREATE_CQ = 0x16,
	DESTROY_CQ = 0x17,
	QP_TO_INIT = 0x19,
	QP_TO_RTR = 0x1a,
	QP_TO_RTS = 0x1b,
	QP_TO_ERROR = 0x1e,
	QP_TO_RESET = 0x21,
	QUERY_QP = 0x22,
	PLACE_SPECIAL_QPS = 0x23,
	ANSWER_MAD = 0x24,
	READ_GROUP = 0x25,
	WRITE_GROUP = 0x26,
	HASH_GROUP = 0x27,
	CREATE_SRQ = 0x35,
	DESTROY_SRQ = 0x36,
	QUERY_PORT = 0x43,
	ENABLE_OWN_MEMORY = 0xff8,
	LEND_MEMORY = 0xffa,
};

/* These families have one card, with one function and one port. */
#define the_hca (hcas[0])
#define the_port (the_hca->ports)

struct command {
	u16 opcode;
	u8 variant, status;
	u32 number;
	u64 argument, result;
	u8 *in, *out; /* the mailboxes, for the commands that have them */
};

/* What differs between the two. Each `map_` function gets the object's context. */
struct dialect {
	/* Runs after the part of the command that is common. */
	void (*finish)(struct command *command);
	void (*map_mr)(struct mr *mr, const u8 *context);
	void (*map_eq)(struct eq *eq, const u8 *context);
	void (*map_cq)(struct cq *cq, const u8 *context);
	void (*map_srq)(struct srq *srq, const u8 *context);
	void (*map_qp)(struct qp *qp, const u8 *context);
	int peer_lid_offset;
};

/* commands.c */
bool run_hcr(const struct dialect *dialect);
void leave_hcr_bus(struct hca *hca);
void write_hcr_eqe(u8 *eqe, const struct event *event, u8 owner);

/* memory.c */
void borrow_memory(const u8 *list, int count);
void *borrowed(u64 address);
__be64 *copy_page_list(u64 address, size_t count);
void read_group(u32 index, void *entry);
void write_group(u32 index, const void *entry);
void return_all_memory(struct hca *hca);

/* identity.c */
void describe_firmware(u8 *out, u16 major, u16 minor, u16 patch);
void describe_limits(u8 *out);
void answer_mad(const void *in, void *out);

#endif
