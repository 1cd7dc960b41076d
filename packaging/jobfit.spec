# Built by packaging/build-rpms. It uses no macro of one distribution, so that any rpmbuild will do.
%global home /usr/lib/jobfit
%global units /usr/lib/systemd/system
%global __os_install_post %{nil}
%global _binary_payload w9.gzdio

# RHEL 8 has Python 3.9 as python39, with few libraries. Its RPMs bring the pure-Python ones, which build-rpms fetches.
%if 0%{?jobfit_el8}
%global python /usr/bin/python3.9
%global python_package python39
%else
%global python /usr/bin/python3
%global python_package python3
%endif

# Nothing is enabled or started on install. An upgrade restarts what was running.
%global stop_on_erase() if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl disable --now %* || :; fi
%global restart_after() if [ -d /run/systemd/system ]; then systemctl daemon-reload && systemctl try-restart %* || :; fi

Name:      jobfit
Version:   %{jobfit_version}
Release:   %{jobfit_release}
Summary:   Sizes LSF and Slurm jobs from site policy and from their earlier runs
Group:     Applications/System
License:   Apache-2.0
Source0:   jobfit-%{version}.tar.gz
BuildArch: noarch
AutoReq:   no

%description
Applies the admin's policy to every submission, measures what each job needed,
and gives the next job of that kind the cheapest reservation.

%package common
Summary:   The jobfit command, its code and its settings
Group:     Applications/System
AutoReq:   no
Requires:  %{python_package} >= 3.9
Requires:  %{python_package}-pyyaml %{python_package}-psutil
%if ! 0%{?jobfit_el8}
Requires:  python3-cachetools python3-filelock python3-clustershell
Requires:  python3-jinja2 python3-tabulate python3-tqdm python3-dateutil
%endif
Requires(pre): systemd
Requires(post): %{python_package} systemd

%description common
What every machine needs. It changes no job until the scheduler's hooks are
written with `jobfit install`, and its policy starts in shadow mode.

%package submit
Summary:   The submit service and the steward of jobfit
Group:     Applications/System
Requires:  jobfit-common = %{version}-%{release}
Recommends: lua-socket lua-posix

%description submit
For login nodes, for workers whose jobs submit others, and for the Slurm
controller.

%package node
Summary:   The sidecar of jobfit, which measures and guards jobs
Group:     Applications/System
Requires:  jobfit-common = %{version}-%{release}

%description node
For worker nodes. It turns on the kernel's delay accounting.

%package collector
Summary:   The collector of jobfit, which keeps the history
Group:     Applications/System
Requires:  jobfit-common = %{version}-%{release}

%description collector
For one machine of the cluster. Reports and backups are made there.

%package plan
Summary:   The planning tools of jobfit
Group:     Applications/System
Requires:  jobfit-common = %{version}-%{release}
Recommends: %{python_package}-matplotlib %{python_package}-numpy %{python_package}-scipy

%description plan
Shows what a policy would have saved and hurt on past jobs, plans sequences of
walltimes and in situ analyses, simulates clusters and ranks purchases. The
last two need XGBoost and Numba from pip. No login or worker node needs it.

%prep
%setup -q

%build
%{jobfit_python} -B packaging/manpages.py generated
%{jobfit_python} -B packaging/completion.py >generated/completion

%install
put() { install -D -p -m "$1" "$2" "%{buildroot}$3"; }
mkdir -p %{buildroot}%{home}/jobfit/_shipped/etc %{buildroot}/etc/jobfit/conf.d
cp -r esub jobstarter jobcache jobcore jobfit %{buildroot}%{home}
cp -r policies %{buildroot}%{home}/jobfit/_shipped
cp -r etc/hooks etc/mail etc/report %{buildroot}%{home}/jobfit/_shipped/etc
%if 0%{?jobfit_el8}
cp -r %{_sourcedir}/libraries/. %{buildroot}%{home}
%endif
chmod -R u=rwX,go=rX %{buildroot}%{home}
sed '1s,/usr/bin/python3,%{python},' packaging/launcher >generated/launcher
put 755 generated/launcher /usr/bin/jobfit
put 644 packaging/site.yaml /etc/jobfit/site.yaml
put 644 policies/observe.yaml /etc/jobfit/policy.yaml
put 644 etc/systemd/jobfit.sysusers /usr/lib/sysusers.d/jobfit.conf
put 644 etc/systemd/jobfit.tmpfiles /usr/lib/tmpfiles.d/jobfit.conf
put 644 etc/systemd/jobfit.sysctl /usr/lib/sysctl.d/60-jobfit.conf
put 644 etc/grafana/jobfit.json /usr/share/jobfit/grafana/jobfit.json
put 644 generated/completion /usr/share/bash-completion/completions/jobfit
for unit in etc/systemd/*.service etc/systemd/*.socket; do put 644 $unit %{units}/${unit##*/}; done
for page in generated/*.[15]; do gzip -9n $page; put 644 $page.gz /usr/share/man/man${page##*.}/${page##*/}.gz; done

%pre common
echo 'u jobfit - "jobfit services" /var/lib/jobfit' | systemd-sysusers --replace=/usr/lib/sysusers.d/jobfit.conf - || :

%post common
systemd-tmpfiles --create /usr/lib/tmpfiles.d/jobfit.conf || :

# Users cannot write byte code here, and a hook would compile the sources anew for every job.
# The byte code of modules that an upgrade has removed would keep their folders, so that goes first.
%posttrans common
find %{home} -depth \( -path '*/__pycache__*' -o -type d -empty \) -delete || :
%{python} -I -m compileall -q -f %{home} || :

%preun common
if [ "$1" = 0 ]; then find %{home} -depth -path '*/__pycache__*' -delete || :; fi

%preun submit
%{stop_on_erase jobfit-submit.socket jobfit-submit.service jobfit-steward.service}

%posttrans submit
%{restart_after jobfit-submit.service jobfit-steward.service}

%post node
/usr/lib/systemd/systemd-sysctl /usr/lib/sysctl.d/60-jobfit.conf || :

%preun node
%{stop_on_erase jobfit-sidecar.socket jobfit-sidecar.service jobfit-limits.socket jobfit-limits.service}

%posttrans node
%{restart_after jobfit-sidecar.service jobfit-limits.service}

%preun collector
%{stop_on_erase jobfit-collector.service}

%posttrans collector
%{restart_after jobfit-collector.service}

%preun plan
if [ "$1" = 0 ]; then
    find %{home}/jobfit/plan -depth -path '*/__pycache__*' -delete || :
fi

%files common
%license LICENSE
%doc README.md CHANGELOG.md docs examples
/usr/bin/jobfit
%{home}
%exclude %{home}/jobstarter/health.py
%exclude %{home}/jobfit/plan
%dir /etc/jobfit
%dir /etc/jobfit/conf.d
%config(noreplace) /etc/jobfit/site.yaml
%config(noreplace) /etc/jobfit/policy.yaml
/usr/lib/sysusers.d/jobfit.conf
/usr/lib/tmpfiles.d/jobfit.conf
/usr/share/bash-completion/completions/jobfit
/usr/share/man/man1/jobfit.1.gz
/usr/share/man/man5/jobfit-policy.5.gz
/usr/share/man/man5/jobfit-site.5.gz

%files submit
%{units}/jobfit-submit.socket
%{units}/jobfit-submit.service
%{units}/jobfit-steward.service

%files node
%{home}/jobstarter/health.py
%{units}/jobfit-sidecar.socket
%{units}/jobfit-sidecar.service
%{units}/jobfit-limits.socket
%{units}/jobfit-limits.service
/usr/lib/sysctl.d/60-jobfit.conf

%files collector
%{units}/jobfit-collector.service
/usr/share/jobfit

%files plan
%{home}/jobfit/plan
