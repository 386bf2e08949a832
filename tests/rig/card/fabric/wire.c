// SPDX-License-Identifier: GPL-2.0
/* Carries packets to the cards of other guests, each in one frame of an Ethernet interface. */
#include <linux/netdevice.h>
#include "fabric.h"

static struct net_device *wire;

/* Each node's address on the wire, once it has been heard. */
static u8 node_addresses[NODE_OF(U16_MAX) + 1][ETH_ALEN];

/* With the loopback interface for a wire, even packets between this guest's ports go over it. */
bool wire_loops_back(void)
{
	return wire && wire->flags & IFF_LOOPBACK;
}

bool wire_has_carrier(void)
{
	return !wire || netif_carrier_ok(wire);
}

static int receive_from_wire(struct sk_buff *buffer, struct net_device *from, struct packet_type *type,
			     struct net_device *original)
{
	struct packet header;

	if (skb_copy_bits(buffer, 0, &header, sizeof(header)) || header.length > MAX_FRAME ||
	    buffer->len < sizeof(header) + header.length ||
	    (NODE_OF(header.sender) == shape.node && !wire_loops_back())) {
		kfree_skb(buffer);
		return NET_RX_DROP;
	}
	ether_addr_copy(node_addresses[NODE_OF(header.sender)], eth_hdr(buffer)->h_source);
	buffer = skb_share_check(buffer, GFP_ATOMIC);
	if (!buffer)
		return NET_RX_DROP;
	enqueue_packet(buffer);
	wake_cards();
	return NET_RX_SUCCESS;
}

static struct packet_type listener = { .type = cpu_to_be16(ETH_P_802_EX1), .func = receive_from_wire };

/* A packet goes to every node, unless its address is one port's own. */
static const u8 *wire_address(const struct packet *packet)
{
	u64 lid = packet->network == NETWORK_INFINIBAND ? packet->receiver :
							  ether_addr_to_u64(packet->to.mac) - MAC(0);

	if (lid < FIRST_MULTICAST_LID && !is_zero_ether_addr(node_addresses[NODE_OF(lid)]))
		return node_addresses[NODE_OF(lid)];
	return wire_loops_back() ? wire->dev_addr : wire->broadcast;
}

void send_on_wire(const struct packet *packet)
{
	size_t size = sizeof(*packet) + packet->length;
	struct sk_buff *buffer;

	if (!wire)
		return;
	buffer = alloc_skb(LL_RESERVED_SPACE(wire) + size, GFP_KERNEL);
	if (!buffer)
		return;
	skb_reserve(buffer, LL_RESERVED_SPACE(wire));
	skb_reset_network_header(buffer);
	skb_put_data(buffer, packet, size);
	buffer->dev = wire;
	buffer->protocol = listener.type;
	dev_hard_header(buffer, wire, ETH_P_802_EX1, wire_address(packet), NULL, size);
	dev_queue_xmit(buffer);
}

int attach_wire(void)
{
	struct net_device *found;

	if (!shape.wire)
		return 0;
	found = dev_get_by_name(&init_net, shape.wire);
	if (!found || found->mtu < MAX_PACKET) {
		pr_err("vhca: the wire must be an interface with an MTU of at least %zu\n", MAX_PACKET);
		if (found)
			dev_put(found);
		return -ENODEV;
	}
	wire = listener.dev = found;
	dev_add_pack(&listener);
	return 0;
}

void detach_wire(void)
{
	if (!wire)
		return;
	dev_remove_pack(&listener);
	mutex_lock(&card_lock);
	dev_put(wire);
	wire = NULL;
	mutex_unlock(&card_lock);
}
