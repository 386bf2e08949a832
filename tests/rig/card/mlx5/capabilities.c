// SPDX-License-Identifier: GPL-2.0
/* What the card says that it can do. */
#include "mlx5.h"

#define ROCE_UDP_PORT 4791
#define FIRST_SOURCE_PORT 0xc000

static bool deth_sqpn, devx, enhanced;
module_param(deth_sqpn, bool, 0444);
MODULE_PARM_DESC(deth_sqpn, "mlx5: let UD QPs send in the name of QP1");
module_param(devx, bool, 0444);
MODULE_PARM_DESC(devx, "mlx5: let processes send their own commands");
module_param(enhanced, bool, 0444);
MODULE_PARM_DESC(enhanced, "mlx5: offer enhanced IPoIB");

#define CAP(field, value) MLX5_SET(cmd_hca_cap, cap, field, value)
#define ETH_CAP(field, value) MLX5_SET(per_protocol_networking_offload_caps, cap, field, value)
#define TABLE_CAP(field, value) MLX5_SET(flow_table_prop_layout, table, field, value)

/* The functions of a card with two Ethernet ports can be bonded, and one that has VFs has an eswitch. */
static void role_caps(const struct hca *hca, void *cap)
{
	bool can_bond = !hca->parent && shape.is_ethernet && shape.ports > 1;
	bool has_eswitch = !hca->parent && shape.vfs;

	CAP(num_ports, hca->port_count);
	/* MLNX_OFED takes a function that has none for one that only manages. */
	CAP(native_port_num, (hca->parent ?: hca)->function + 1);
	CAP(vport_group_manager, can_bond || has_eswitch);
	if (can_bond) {
		CAP(lag_master, 1);
		CAP(lag_tx_port_affinity, 1);
		CAP(num_lag_ports, MAX_PORTS);
	}
	if (has_eswitch) {
		CAP(eswitch_manager, 1);
		CAP(log_max_l2_table, 8);
		/* The driver shares these out among the representors. */
		CAP(log_max_tir, 10);
	}
}

static void general_caps(void *cap)
{
	CAP(port_type, shape.is_ethernet ? MLX5_CAP_PORT_TYPE_ETH : MLX5_CAP_PORT_TYPE_IB);
	CAP(ib_virt, !shape.is_ethernet);
	CAP(ipoib_enhanced_offloads, enhanced);
	CAP(eth_net_offloads, shape.is_ethernet);
	CAP(nic_flow_table, enhanced || shape.is_ethernet);
	CAP(roce, shape.has_roce);
	CAP(roce_accl, shape.has_roce);
	CAP(cc_query_allowed, shape.has_roce);
	CAP(enhanced_error_q_counters, shape.has_fabric);
	/* A bond's management datagrams leave by one plain QP for each leg. */
	CAP(set_deth_sqpn, deth_sqpn || (shape.has_roce && shape.ports > 1));
	CAP(force_teardown, 1);
	CAP(vport_counters, 1);
	CAP(max_qp_cnt, 16);
	CAP(out_of_seq_cnt, 1);
	CAP(retransmission_q_counters, 1);
	CAP(rc, 1);
	CAP(ud, 1);
	CAP(xrc, 1);
	CAP(dct, devx);
	CAP(compact_address_vector, 1);
	CAP(debug, 1);
	CAP(atomic, 1);
	CAP(drain_sigerr, 1);
	CAP(log_max_uctx, devx ? 10 : 0);
	CAP(log_max_qp, 17);
	CAP(log_max_qp_sz, 15);
	CAP(log_max_wq_sz, 15);
	CAP(log_max_cq, 17);
	CAP(log_max_cq_sz, 22);
	CAP(log_max_eq, 6);
	CAP(log_max_eq_sz, 22);
	CAP(log_max_srq, 16);
	CAP(log_max_srq_sz, 15);
	CAP(log_max_rmp, 16);
	CAP(log_max_mkey, 16);
	CAP(log_max_pd, 16);
	CAP(log_max_msg, 30);
	CAP(log_max_klm_list_size, 16);
	CAP(log_max_mrw_sz, 64);
	CAP(log_max_ra_req_qp, 4);
	CAP(log_max_ra_res_qp, 4);
	CAP(log_max_ra_req_dc, 4);
	CAP(log_max_ra_res_dc, 4);
	CAP(log_max_mcg, 10);
	CAP(log_max_rqt_size, 11);
	CAP(log_max_transport_domain, 16);
	CAP(log_max_current_uc_list, 4);
	CAP(log_max_current_mc_list, 4);
	CAP(log_max_vlan_list, 4);
	CAP(max_wqe_sz_sq, 1024);
	CAP(max_wqe_sz_sq_dc, 1024);
	CAP(max_wqe_sz_rq, 512);
	CAP(max_qp_mcg, 64);
	CAP(local_ca_ack_delay, 16);
	CAP(log_pg_sz, 12);
	/* No BlueFlame: its self-test spins, and on one CPU this card would never get to answer. */
	CAP(log_bf_reg_size, 9);
	CAP(num_of_uars_per_page, 1);
	CAP(device_frequency_khz, 156250);
	CAP(device_frequency_mhz, 156);
}

/* Only the fabric executes atomic requests. The driver offers them if they use the host's byte order. */
static void atomic_caps(void *cap)
{
	MLX5_SET(atomic_caps, cap, atomic_operations, 3);
	MLX5_SET(atomic_caps, cap, atomic_size_qp, 8);
	MLX5_SET(atomic_caps, cap, atomic_req_8B_endianness_mode, shape.has_fabric);
}

static void roce_caps(void *cap)
{
	MLX5_SET(roce_cap, cap, l3_type, MLX5_ROCE_L3_TYPE_IPV4_CAP | MLX5_ROCE_L3_TYPE_IPV6_CAP);
	MLX5_SET(roce_cap, cap, roce_version, MLX5_ROCE_VERSION_1_CAP | MLX5_ROCE_VERSION_2_CAP);
	MLX5_SET(roce_cap, cap, r_roce_dest_udp_port, ROCE_UDP_PORT);
	MLX5_SET(roce_cap, cap, r_roce_min_src_udp_port, FIRST_SOURCE_PORT);
	MLX5_SET(roce_cap, cap, r_roce_max_src_udp_port, U16_MAX);
	MLX5_SET(roce_cap, cap, roce_address_table_size, ROCE_ADDRESSES);
}

static void table_caps(void *table)
{
	TABLE_CAP(ft_support, 1);
	TABLE_CAP(flow_modify_en, 1);
	TABLE_CAP(modify_root, 1);
	TABLE_CAP(identified_miss_table_mode, 1);
	TABLE_CAP(flow_table_modify, 1);
	TABLE_CAP(log_max_ft_size, 16);
	TABLE_CAP(max_ft_level, 255);
}

/* Switchdev needs this table to keep RoCE working on the eswitch's manager. */
static void rdma_table_caps(void *table)
{
	table_caps(table);
	TABLE_CAP(table_miss_action_domain, 1);
}

void query_capabilities(const struct hca *hca, int type, void *cap)
{
	switch (type) {
	case MLX5_CAP_GENERAL:
		general_caps(cap);
		role_caps(hca, cap);
		break;
	case MLX5_CAP_ATOMIC:
		atomic_caps(cap);
		break;
	case MLX5_CAP_ROCE:
		roce_caps(cap);
		break;
	case MLX5_CAP_DEBUG:
		MLX5_SET(debug_cap, cap, resource_dump, 1);
		break;
	case MLX5_CAP_FLOW_TABLE:
		table_caps(MLX5_ADDR_OF(flow_table_nic_cap, cap, flow_table_properties_nic_receive));
		if (shape.vfs)
			rdma_table_caps(MLX5_ADDR_OF(flow_table_nic_cap, cap, flow_table_properties_nic_receive_rdma));
		break;
	case MLX5_CAP_ESWITCH_FLOW_TABLE:
		table_caps(MLX5_ADDR_OF(flow_table_eswitch_cap, cap, flow_table_properties_nic_esw_fdb));
		table_caps(MLX5_ADDR_OF(flow_table_eswitch_cap, cap, flow_table_properties_esw_acl_ingress));
		table_caps(MLX5_ADDR_OF(flow_table_eswitch_cap, cap, flow_table_properties_esw_acl_egress));
		break;
	case MLX5_CAP_ETHERNET_OFFLOADS:
		ETH_CAP(csum_cap, 1);
		ETH_CAP(vlan_cap, 1);
		ETH_CAP(max_lso_cap, 16);
		ETH_CAP(rss_ind_tbl_cap, 8);
		ETH_CAP(self_lb_en_modifiable, 1);
		ETH_CAP(wqe_inline_mode, MLX5_CAP_INLINE_MODE_NOT_REQUIRED);
		break;
	}
}
