#include "core/control_groups.h"

#include "support/files.h"

namespace tercel::testing {
namespace {

class ControlGroupsTest : public ::testing::Test {
 protected:
  void put(const std::string& name, std::string_view text) const {
    std::filesystem::create_directories((root.path() / name).parent_path());
    root.write(name, text);
  }

  TemporaryFolder root;
  ControlGroups groups{root.path()};
};

TEST_F(ControlGroupsTest, TakesTheTightestOfNestedGroupsInV2) {
  put("proc/self/cgroup", "0::/jobs.slice/job:7/step\n");
  put("sys/fs/cgroup/jobs.slice/cpu.max", "800000 100000\n");
  put("sys/fs/cgroup/jobs.slice/memory.max", "9000\n");
  put("sys/fs/cgroup/jobs.slice/memory.stat", "file 500\nanon 8000\n");
  put("sys/fs/cgroup/jobs.slice/job:7/cpu.max", "250000 100000\n");
  put("sys/fs/cgroup/jobs.slice/job:7/memory.max", "4000\n");
  put("sys/fs/cgroup/jobs.slice/job:7/step/cpu.max", "max 100000\n");
  put("sys/fs/cgroup/jobs.slice/job:7/step/memory.max", "max\n");
  put("sys/fs/cgroup/jobs.slice/other/cpu.max", "100000 100000\n");
  EXPECT_EQ(groups.processors(), 3);
  EXPECT_EQ(groups.memory_headroom(), 1000);
}

TEST_F(ControlGroupsTest, FollowsEachControllersOwnPathInV1) {
  put("proc/self/cgroup", "5:cpuset:/c\n4:memory:/m/inner\n3:cpu,cpuacct:/a/b\n0::/unified\n");
  put("sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us", "100000\n");
  put("sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us", "50000\n");
  put("sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_quota_us", "-1\n");
  put("sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/memory/m/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/m/memory.stat", "rss 1\ntotal_rss 2000\n");
  put("sys/fs/cgroup/memory/m/inner/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(groups.processors(), 2);
  EXPECT_EQ(groups.memory_headroom(), 3000);
}

TEST_F(ControlGroupsTest, FindsItsGroupWhereOnlyAContainersSubtreeIsMounted) {
  put("proc/self/cgroup", "4:memory:/docker/abc/worker\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  EXPECT_EQ(groups.memory_headroom(), 5000);
  put("sys/fs/cgroup/memory/worker/memory.limit_in_bytes", "700\n");
  EXPECT_EQ(groups.memory_headroom(), 700);
}

TEST_F(ControlGroupsTest, FindsNoLimitWithoutGroups) {
  EXPECT_FALSE(groups.processors());
  EXPECT_FALSE(groups.memory_headroom());
}

}  // namespace
}  // namespace tercel::testing
