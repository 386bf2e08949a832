/*
 * Two ends of a connection, of which the server forgets to post its receives again.
 *
 *   leak server PORT RECEIVES [srq]   posts this many in all, and goes on polling
 *   leak client PORT SENDS            sends this many, and retries for ever
 *   leak overrun PORT                 a client that posts more than its CQ holds, and never polls
 *
 * Each prints its QP's number once it is connected.
 */
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEPTH 16
#define FOR_EVER 7
#define MUST(call) do { if (call) { perror(#call); exit(1); } } while (0)

static char message[64];
static struct rdma_conn_param retries = { .retry_count = FOR_EVER, .rnr_retry_count = FOR_EVER };
static struct ibv_qp_init_attr shape = {
	.cap = { DEPTH, DEPTH, 1, 1, 0 }, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
};

static struct rdma_cm_id *endpoint(const char *port, int flags)
{
	struct rdma_addrinfo hints = { .ai_port_space = RDMA_PS_TCP, .ai_flags = flags }, *address;
	struct rdma_cm_id *id;

	MUST(rdma_getaddrinfo("192.0.2.1", port, &hints, &address));
	MUST(rdma_create_ep(&id, address, NULL, NULL));
	return id;
}

static struct ibv_mr *make_qp(struct rdma_cm_id *id)
{
	struct ibv_mr *region;

	MUST(rdma_create_qp(id, NULL, &shape));
	MUST(!(region = rdma_reg_msgs(id, message, sizeof(message))));
	return region;
}

static void serve(const char *port, int receives, int wants_srq)
{
	struct rdma_cm_id *listener = endpoint(port, RAI_PASSIVE), *id;
	struct ibv_srq_init_attr shared = { .attr = { DEPTH, 1, 0 } };
	struct ibv_mr *region;
	struct ibv_wc done;

	MUST(rdma_listen(listener, 1));
	puts("listening");
	MUST(rdma_get_request(listener, &id));
	MUST(wants_srq && rdma_create_srq(id, NULL, &shared));
	region = make_qp(id);
	MUST(rdma_post_recv(id, NULL, message, sizeof(message), region));
	MUST(rdma_accept(id, &retries));
	printf("qpn %d\n", id->qp->qp_num);
	while (rdma_get_recv_comp(id, &done) > 0)
		MUST(--receives > 0 && rdma_post_recv(id, NULL, message, sizeof(message), region));
}

static void send_messages(const char *port, int sends, int overruns)
{
	struct rdma_cm_id *id = endpoint(port, 0);
	struct ibv_mr *region;
	struct ibv_wc done;

	MUST(overruns && !(shape.send_cq = ibv_create_cq(id->verbs, 3, NULL, NULL, 0)));
	region = make_qp(id);
	MUST(rdma_connect(id, &retries));
	printf("qpn %d\n", id->qp->qp_num);
	while (sends--) {
		usleep(20000);
		MUST(rdma_post_send(id, NULL, message, sizeof(message), region, 0));
		MUST(!overruns && rdma_get_send_comp(id, &done) < 0);
	}
}

int main(int count, char **words)
{
	setlinebuf(stdout);
	if (count >= 4 && !strcmp(words[1], "server"))
		serve(words[2], atoi(words[3]), count > 4);
	else if (count == 4 && !strcmp(words[1], "client"))
		send_messages(words[2], atoi(words[3]), 0);
	else if (count == 3 && !strcmp(words[1], "overrun"))
		send_messages(words[2], DEPTH / 2, 1);
	else
		return 2;
	return pause();
}
