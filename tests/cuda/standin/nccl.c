// NCCL's entry points, by NVIDIA's own header. Each hands its arguments to nccl.py.
#define __CUDA_FP16_H__  // nccl.h includes these two, which need the compiler's own headers
#define __CUDA_BF16_H__
#include <nccl.h>
#include <sys/random.h>

struct Call {
  const char *kind;
  ncclComm_t comm;
  const void *source;
  void *target;
  size_t count;
  int dtype, op, peer, in_group;
};

ncclResult_t (*standin_nccl)(struct Call *);

static __thread int group_depth, group_has_calls;

static ncclResult_t hand_over(struct Call *call) {
  call->in_group = group_has_calls = group_depth > 0;
  return standin_nccl(call);
}

#define CALL(...) hand_over(&(struct Call){__VA_ARGS__})
#define TYPED size_t count, ncclDataType_t dtype
#define ON ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int ranks, ncclUniqueId id, int rank) {
  return CALL("init", .source = &id, .target = made, .count = ranks, .peer = rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  return ncclCommInitRank(made, ranks, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made,
                           ncclConfig_t *config) {
  return CALL("split", comm, .target = made, .op = color, .peer = key);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
  return CALL("size", comm, .target = size);
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
  return CALL("rank", comm, .target = rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  return *error = ncclSuccess;
}

// An empty group must not reach Python. torch opens one on a new thread to abort a process group
// that was never destroyed, and that thread would block forever if Python is already exiting.
ncclResult_t ncclGroupStart(void) {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  return --group_depth == 0 && group_has_calls ? CALL("group_end") : ncclSuccess;
}

ncclResult_t ncclSend(const void *source, TYPED, int peer, ON) {
  return CALL("send", comm, source, NULL, count, dtype, .peer = peer);
}

ncclResult_t ncclRecv(void *target, TYPED, int peer, ON) {
  return CALL("recv", comm, NULL, target, count, dtype, .peer = peer);
}

ncclResult_t ncclAllReduce(const void *source, void *target, TYPED, ncclRedOp_t op, ON) {
  return CALL("all_reduce", comm, source, target, count, dtype, op);
}

ncclResult_t ncclReduce(const void *source, void *target, TYPED, ncclRedOp_t op, int root, ON) {
  return CALL("reduce", comm, source, target, count, dtype, op, root);
}

ncclResult_t ncclReduceScatter(const void *source, void *target, TYPED, ncclRedOp_t op, ON) {
  return CALL("reduce_scatter", comm, source, target, count, dtype, op);
}

ncclResult_t ncclBroadcast(const void *source, void *target, TYPED, int root, ON) {
  return CALL("broadcast", comm, source, target, count, dtype, .peer = root);
}

ncclResult_t ncclBcast(void *buffer, TYPED, int root, ON) {
  return ncclBroadcast(buffer, buffer, count, dtype, root, comm, stream);
}

ncclResult_t ncclAllGather(const void *source, void *target, TYPED, ON) {
  return CALL("all_gather", comm, source, target, count, dtype);
}

ncclResult_t ncclGather(const void *source, void *target, TYPED, int root, ON) {
  return CALL("gather", comm, source, target, count, dtype, .peer = root);
}

ncclResult_t ncclAlltoAll(const void *source, void *target, TYPED, ON) {
  return CALL("all_to_all", comm, source, target, count, dtype);
}
